"""A Flower Grid whose nodes run the real ClientApp in this process, and which keeps a record."""

import json
from dataclasses import dataclass
from itertools import count as count_up

from flwr.app import Context, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from iff_fcu_app.client_app import app
from iff_fcu_app.core.messages import unpack_call, unpack_reply

RUN_IDS = count_up(1)


@dataclass
class Exchange:
    site: str
    client: str
    call: Message
    reply: Message

    @property
    def kind(self):
        return self.call.metadata.message_type

    @property
    def arrays(self):
        return unpack_call(self.call)[2]

    @property
    def config(self):
        return dict(self.call.content["config"])

    @property
    def returned(self):
        return unpack_reply(self.reply).weights


class LocalGrid:
    def __init__(self, count, tamper=None, record=True):
        """`tamper` takes an Exchange, and returns the reply to deliver, or None for none."""
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        # Node ids fall as site numbers rise, so that an order by id would be the wrong one.
        self.partitions = {9000 - 7 * partition: partition for partition in range(count)}
        self.run_id = next(RUN_IDS)
        self.tamper, self.record, self.exchanges = tamper, record, []

    def get_node_ids(self):
        return sorted(self.partitions)

    def send_and_receive(self, messages, *, timeout=None):
        replies = [self._deliver(message) for message in messages]
        return [reply for reply in reversed(replies) if reply is not None]

    def _deliver(self, call):
        node = call.metadata.dst_node_id
        partition = self.partitions[node]
        node_config = {"partition-id": partition, "num-partitions": len(self.partitions)}
        reply = app(call, Context(self.run_id, node, node_config, RecordDict(), {}))
        client = json.loads(call.content["briefing"]["json"])["client"].partition(":")[2]
        exchange = Exchange(f"site-{partition + 1}", client, call, reply)
        if self.record:
            self.exchanges.append(exchange)
        return self.tamper(exchange) if self.tamper else reply
