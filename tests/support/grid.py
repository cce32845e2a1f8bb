"""The local backend's grid, with a record of every exchange and a way to spoil replies."""

from collections import Counter
from dataclasses import dataclass
from itertools import count

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from flwr.proto.node_pb2 import NodeInfo

from iff_fcu_app.client_app import app
from iff_fcu_app.core.messages import header_of, unpack_call, unpack_reply
from iff_fcu_app.core.weights import copied
from iff_fcu_app.runtime.local import LocalGrid

RUN_IDS = count(1)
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


class WatchedGrid(LocalGrid):
    def __init__(self, nodes, tamper=None, answer=app):
        """`nodes` is a count of simulated ones, or real ones' node configs by their registered names.

        `tamper` takes an Exchange, and returns the reply to deliver, or None for one that never comes.
        """
        self.simulated = isinstance(nodes, int)
        if self.simulated:
            nodes = {f"site-{n + 1}": {"partition-id": n, "num-partitions": nodes} for n in range(nodes)}
        pairs = list(nodes.items() if isinstance(nodes, dict) else nodes)
        # Node ids fall as site numbers rise, so that an order by id would be the wrong one.
        self.names = {9000 - 7 * n: name for n, (name, _) in enumerate(pairs)}
        configs = {node: config for node, (_, config) in zip(self.names, pairs, strict=True)}
        super().__init__(configs, answer, run_id=next(RUN_IDS))
        self.offline, self.sessions = set(), Counter()  # by name
        self.tamper, self.exchanges = tamper, []

    def get_nodes(self):
        return [
            NodeInfo(
                node_id=node, name="" if self.simulated else name, last_activated_at=str(self.sessions[name])
            )
            for node, name in sorted(self.names.items())
            if name not in self.offline
        ]

    def pull_messages(self, message_ids):
        return super().pull_messages(reversed(message_ids))

    def deliver(self, call):
        client = header_of(call).client.partition(":")[2]
        exchange = Exchange(self.names[call.metadata.dst_node_id], client, call, super().deliver(call))
        self.exchanges.append(exchange)
        reply = self.tamper(exchange) if self.tamper else exchange.reply
        if reply is HANGS:
            return None
        return reply or flowers_error(call, ErrorCode.MESSAGE_UNAVAILABLE)


def flowers_error(call, code):
    """As the SuperLink makes them: from itself, and not from the node."""
    error = Message(Error(code, "Flower's own words"), reply_to=call)
    error.metadata.__dict__["_src_node_id"] = 1
    return error
