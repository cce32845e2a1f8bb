"""A Flower Grid whose nodes run the real ClientApp in this process, and which keeps a record."""

import json
from collections import Counter
from dataclasses import dataclass
from itertools import count as count_up
from uuid import uuid4

from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.task_identity import TaskIdentity

from iff_fcu_app.client_app import app
from iff_fcu_app.core.messages import unpack_call, unpack_reply
from iff_fcu_app.core.weights import copied

RUN_IDS = count_up(1)
HANGS = object()  # from `tamper`: not even Flower answers, so the server's own limit must end the wait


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
        return copied(unpack_reply(self.reply).weights)


class LocalGrid:
    def __init__(self, nodes, tamper=None, record=True):
        """`nodes` is a count of simulated ones, or real ones' node configs by their registered names.

        `tamper` takes an Exchange, and returns the reply to deliver, or None for one that never comes.
        """
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        self.run_id, self.simulated = next(RUN_IDS), isinstance(nodes, int)
        if self.simulated:
            nodes = {f"site-{n + 1}": {"partition-id": n, "num-partitions": nodes} for n in range(nodes)}
        pairs = list(nodes.items() if isinstance(nodes, dict) else nodes)
        # Node ids fall as site numbers rise, so that an order by id would be the wrong one.
        self.names = {9000 - 7 * n: name for n, (name, _) in enumerate(pairs)}
        self.contexts = {
            node: Context(self.run_id, node, config, RecordDict(), {})
            for node, (_, config) in zip(self.names, pairs, strict=True)
        }
        self.offline, self.sessions = set(), Counter()  # by name
        self.tamper, self.record, self.exchanges, self._replies = tamper, record, [], {}

    def get_nodes(self):
        return [
            NodeInfo(
                node_id=node, name="" if self.simulated else name, last_activated_at=str(self.sessions[name])
            )
            for node, name in sorted(self.names.items())
            if name not in self.offline
        ]

    def get_node_ids(self):
        return [node.node_id for node in self.get_nodes()]

    def push_messages(self, messages):
        for call in messages:
            call.metadata.__dict__["_message_id"] = str(uuid4())
            reply = self._deliver(call) or flowers_error(call, ErrorCode.MESSAGE_UNAVAILABLE)
            self._replies[call.metadata.message_id] = reply
        return [call.metadata.message_id for call in messages]

    def pull_messages(self, ids):
        return [reply for each in reversed(ids) if (reply := self._replies.pop(each, HANGS)) is not HANGS]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(list(messages)))

    def _deliver(self, call):
        node = call.metadata.dst_node_id
        reply = app(call, self.contexts[node])
        client = json.loads(call.content["header"]["json"])["client"].partition(":")[2]
        exchange = Exchange(self.names[node], client, call, reply)
        if self.record:
            self.exchanges.append(exchange)
        return self.tamper(exchange) if self.tamper else reply


def flowers_error(call, code):
    """As the SuperLink makes them: from itself, and not from the node."""
    error = Message(Error(code, "Flower's own words"), reply_to=call)
    error.metadata.__dict__["_src_node_id"] = 1
    return error
