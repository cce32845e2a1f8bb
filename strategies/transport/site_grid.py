"""The Flower Grid that a Strategy's hooks get, in which only the sites of one round exist."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import cast

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.messages import HEADER, MODEL, Kind, Scalars, records_of
from iff_fcu_app.core.weights import Weights
from strategies.transport.federation import Federation

FIRST_NODE = 2  # Flower's SuperLink has the id 1

# Takes a site's name, the kind of call, its config and its arrays, and returns the call with its header.
Address = Callable[[str, Kind, Scalars, dict[str, ArrayRecord]], Message]


def site_of_node(federation: Federation, node: int) -> str:
    """Return the name of the site in `federation` that has the id `node` in a `SiteGrid`."""
    return federation.names[node - FIRST_NODE]


class SiteGrid(Grid):
    """Takes ordinary Flower messages, and delivers them with the federation's checks and retries.

    A site's node has the same id in every job, so a Strategy can keep state by that id. No removed site has
    a node here, so no Strategy can train on one.

    Args:
        federation: The connection to the sites.
        sites: The names of the sites that have a node.
        address: Turns the content of an ordinary message into a call.
    """

    def __init__(self, federation: Federation, sites: Sequence[str], address: Address) -> None:
        self._federation = federation
        self._address = address
        ids = {name: node for node, name in enumerate(federation.names, FIRST_NODE)}
        self._sites = {ids[site]: site for site in sites}
        self._replies: dict[str, Message] = {}
        self._message_ids = count(1)

    def set_run(self, run: Run) -> None:
        """Take `run` as the one that the grid works for."""
        self._federation.grid.set_run(run)

    @property
    def run(self) -> Run:
        """The run that the grid works for."""
        return self._federation.grid.run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """Return a new message. The arguments are those of Flower's `Message`."""
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_nodes(self) -> list[NodeInfo]:
        """Return each site's node, with the site's name."""
        return [NodeInfo(node_id=node, name=site) for node, site in self._sites.items()]

    def get_node_ids(self) -> list[int]:
        """Return the ids of the nodes, in the order of the sites."""
        return list(self._sites)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Have the `messages` answered, and return the ids by which their replies can be pulled."""
        replies = {str(next(self._message_ids)): reply for reply in self.send_and_receive(messages)}
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the replies to the messages with `message_ids`, each only once."""
        return [self._replies.pop(each) for each in message_ids if each in self._replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Return the replies to `messages`, in site order. `compute.timeout` holds in place of `timeout`."""
        replies, _ = self.send_with_quorum(messages, None, quorum=0)
        return list(replies.values())

    def send_with_quorum(
        self, messages: Iterable[Message], like: Weights | None, quorum: int
    ) -> tuple[dict[str, Message], list[str]]:
        """Do as `Federation.send_with_quorum` does, for ordinary `messages`.

        The replies come in site order, whatever the order of the messages, so that sums run in that order.

        Raises:
            JobError: A message goes to no node of this grid, or is not one that a site can answer.
        """
        by_site: dict[str, Message] = {}
        for message in sorted(messages, key=lambda message: message.metadata.dst_node_id):
            site = self._sites.get(message.metadata.dst_node_id)
            if site is None or site in by_site:
                raise JobError(
                    "The Strategy sends a message to an unknown node, or two to one node. Send at most one "
                    "to each of the `grid.get_node_ids()` of the grid that its hook is given."
                )
            by_site[site] = message
        calls = [self._as_call(site, message) for site, message in by_site.items()]
        replies, absent = self._federation.send_with_quorum(calls, like, quorum)
        ordinary = {}
        for site, reply in replies.items():
            content = RecordDict({name: record for name, record in reply.content.items() if name != HEADER})
            ordinary[site] = Message(content, reply_to=by_site[site])
        return ordinary, absent

    def _as_call(self, site: str, message: Message) -> Message:
        kind = message.metadata.message_type
        arrays = records_of(message.content)
        if kind not in ("train", "evaluate") or MODEL not in arrays:
            raise JobError(
                "The Strategy sends a message that a site cannot answer. It must have the type 'train' or "
                "'evaluate', and the model under the key 'arrays'."
            )
        config = {
            key: value for record in message.content.config_records.values() for key, value in record.items()
        }
        return self._address(site, cast(Kind, kind), cast(Scalars, config), arrays)
