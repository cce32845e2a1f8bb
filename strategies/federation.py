"""The sites, by name. Flower's node ids stay in this module."""

import json
import time
from collections.abc import Collection, Iterable

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from iff_fcu_app.config import Settings
from iff_fcu_app.core.messages import Briefing, Kind, Reply, Scalars, pack_call, unpack_reply
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.store import SiteRecord
from iff_fcu_app.errors import InputError, JobError, abridged

SITE_CLIENT = "clients.site:SiteClient"
NODE_WAIT_SECONDS = 10


class Federation:
    def __init__(self, grid: Grid, settings: Settings, gone: Collection[str] = ()) -> None:
        """Ask every node who it is. The sites that are `gone` give their name, and get no further message."""
        self.grid, self.settings = grid, settings
        self.spec: ModelSpec | None = None
        self._nodes = {f"node {node}": node for node in self._wait_for_nodes()}
        config: Scalars = {"gone": json.dumps(list(gone))}
        replies = self.exchange([self.message(node, "query", SITE_CLIENT, config) for node in self._nodes])
        answers = {
            reply.metrics["name"]: (self._nodes[node], reply.metrics) for node, reply in replies.items()
        }

        present = {name: answers[name] for name in settings.sites.names if name not in gone}
        for name, (_, answer) in present.items():
            if "fault" in answer:
                raise InputError(f"{name}: {answer['fault']!s}")
        self._nodes = {name: node for name, (node, _) in present.items()}
        self.sites = {
            name: SiteRecord.model_validate_json(str(answer["record"]))
            for name, (_, answer) in present.items()
        }
        self.devices = sorted({str(answer["device"]) for _, answer in present.values()})
        _, first = next(iter(present.values()))
        self.classes = tuple(json.loads(str(first["classes"])))

    def message(self, site: str, kind: Kind, client: str, config: Scalars, **arrays: ArrayRecord) -> Message:
        briefing = Briefing(client=client, settings=self.settings, spec=self.spec)
        return pack_call(self._nodes[site], kind, briefing, config, arrays)

    def send(self, messages: Iterable[Message]) -> Iterable[Message]:
        return self.grid.send_and_receive(messages, timeout=self.settings.compute.timeout)

    def collect(self, replies: Iterable[Message], sites: Iterable[str]) -> dict[str, Reply]:
        """One reply from each of `sites`, in that order. A missing or failed one stops the job."""
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        by_site = {site: by_node.get(self._nodes[site]) for site in sites}
        faults = [f"{site} failed: {r.error.reason}" for site, r in by_site.items() if r and r.has_error()]
        if silent := [site for site, reply in by_site.items() if reply is None]:
            faults.append(
                f"No reply from {abridged(silent)} within compute.timeout = "
                f"{self.settings.compute.timeout:g} seconds. Raise that if the work takes longer."
            )
        if faults:
            raise JobError(abridged(faults, 5, "\n"))
        return {site: unpack_reply(reply) for site, reply in by_site.items() if reply}

    def exchange(self, messages: Iterable[Message]) -> dict[str, Reply]:
        messages = list(messages)
        names = {node: site for site, node in self._nodes.items()}
        return self.collect(
            self.send(messages), [names[message.metadata.dst_node_id] for message in messages]
        )

    def _wait_for_nodes(self) -> list[int]:
        count, deadline = self.settings.sites.count, time.monotonic() + NODE_WAIT_SECONDS
        while len(nodes := list(self.grid.get_node_ids())) < count and time.monotonic() < deadline:
            time.sleep(0.05)
        if len(nodes) != count:
            raise InputError(
                f"Flower has {len(nodes)} nodes, but sites.count = {count}. "
                f'Pass --federation-config "num-supernodes={count} client-resources-num-cpus=1" to flwr run.'
            )
        return nodes
