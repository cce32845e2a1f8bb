"""The sites, by name. Flower's node ids stay in this module."""

import copy
import json
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from iff_fcu_app.config import Settings
from iff_fcu_app.core import events
from iff_fcu_app.core.messages import (
    DIVERGED,
    OF_PART,
    REFUSED,
    Briefing,
    Kind,
    Reply,
    Scalars,
    pack_call,
    payload_bytes,
    unpack_reply,
)
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.errors import DivergedError, InputError, JobError, abridged
from iff_fcu_app.roster import Part, Roster, Selection, SiteRecord

SITE_CLIENT = "clients.site:SiteClient"
NODE_WAIT_SECONDS = 30


class Federation:
    def __init__(self, grid: Grid, settings: Settings, roster: Roster | None = None) -> None:
        """Ask every node who it is. The sites that are gone give their name, and get no further message."""
        self.grid, self.settings, self._roster = grid, settings, roster
        self.spec: ModelSpec | None = None
        self.markers: Mapping[str, int] = {}
        self.dispensable = set(roster.audited if roster else ())  # removed, so their silence stops nothing
        self._hosts: dict[str, str] = {}  # the site of a part that answers
        self.bytes_sent = 0  # both ways
        answers = sorted(self._call_the_roll().items(), key=lambda item: int(item[1]["position"]))
        self.names = roster.sites if roster else tuple(str(answer["name"]) for _, answer in answers)
        present = {str(answer["name"]): (node, answer) for node, answer in answers if "record" in answer}
        self._nodes = {name: node for name, (node, _) in present.items()}
        self.sites = {
            name: SiteRecord.model_validate_json(str(answer["record"]))
            for name, (_, answer) in present.items()
        }
        self.devices = sorted({str(answer["device"]) for _, answer in present.values()})
        _, first = next(iter(present.values()))
        self.classes = tuple(json.loads(str(first["classes"])))
        for part in roster.parts if roster else ():
            if part.name in self.dispensable:
                self._meet(part)

    def divide(self, selection: Selection) -> Part | None:
        """From now on, that part answers as a site of its own. None if nothing of it is left."""
        assert self._roster
        site, config = selection.site, {"selection": selection.model_dump_json()}
        replies = self.send([self.message(site, "query", "clients.divide:DivideClient", {**config})])
        _raise_refusals(replies)
        if not (answer := self.collect(replies, [site])[site].metrics):
            return None
        self._roster = self._roster.with_part(part := Part.model_validate_json(str(answer["part"])))
        self._meet(part)
        return part

    def _meet(self, part: Part) -> None:
        self._nodes[part.name], self._hosts[part.name] = self._nodes[part.site], part.site
        calls = (self.message(name, "query", SITE_CLIENT, {}) for name in (part.site, part.name))
        for name, reply in self.exchange(calls).items():
            if "record" in reply.metrics:
                self.sites[name] = SiteRecord.model_validate_json(str(reply.metrics["record"]))

    def under(self, settings: Settings, without: Collection[str] = ()) -> Self:
        """The same nodes, for another experiment."""
        other = copy.copy(self)
        other.settings, other.sites = (
            settings,
            {s: record for s, record in self.sites.items() if s not in without},
        )
        return other

    def message(
        self,
        site: str,
        kind: Kind,
        client: str,
        config: Scalars,
        arrays: Mapping[str, ArrayRecord] | None = None,
        options: dict[str, Any] | None = None,
    ) -> Message:
        briefing = Briefing(
            client=client,
            settings=self.settings,
            spec=self.spec,
            roster=self._roster,
            part=site if site in self._hosts else None,
            marker_label=self.markers.get(self._hosts.get(site, site)),
            options=options or {},
        )
        return pack_call(self._nodes[site], kind, briefing, config, arrays or {})

    def send(self, messages: Iterable[Message]) -> list[Message]:
        calls = list(messages)
        self.bytes_sent += sum(map(payload_bytes, calls))
        replies = list(self.grid.send_and_receive(calls, timeout=self.settings.compute.timeout))
        self.bytes_sent += sum(map(payload_bytes, replies))
        return replies

    def collect(self, replies: Iterable[Message], sites: Iterable[str]) -> dict[str, Reply]:
        """One reply from each of `sites`, in that order. A missing or failed one stops the job."""
        by_address = {(reply.metadata.src_node_id, reply.metadata.group_id): reply for reply in replies}
        by_site = {site: by_address.get(self._address(site)) for site in sites}
        for site, r in list(by_site.items()):
            if site in self.dispensable and (not r or r.has_error()):
                self.dismiss(site, f"it failed: {r.error.reason}" if r else "it did not reply in time")
                del by_site[site]
        faults = [f"{site} failed: {r.error.reason}" for site, r in by_site.items() if r and r.has_error()]
        if silent := [site for site, reply in by_site.items() if reply is None]:
            faults.append(
                f"No reply from {abridged(silent)} within compute.timeout = "
                f"{self.settings.compute.timeout:g} seconds. Raise that if the work takes longer."
            )
        if faults:
            codes = {r.error.code for r in by_site.values() if r and r.has_error()}
            raise (DivergedError if codes == {DIVERGED} and not silent else JobError)(
                abridged(faults, 5, "\n")
            )
        return {site: unpack_reply(reply) for site, reply in by_site.items() if reply}

    def dismiss(self, site: str, reason: str) -> None:
        events.note(f"Going on without {site}, since {reason.removesuffix('.')}.")
        self.sites.pop(site, None)

    def exchange(self, messages: Iterable[Message]) -> dict[str, Reply]:
        messages = list(messages)
        names = {self._address(site): site for site in self._nodes}
        called = [names[message.metadata.dst_node_id, message.metadata.group_id] for message in messages]
        return self.collect(self.send(messages), called)

    def _address(self, site: str) -> tuple[int, str]:
        return self._nodes[site], OF_PART if site in self._hosts else ""

    def _call_the_roll(self) -> dict[int, Scalars]:
        """Each node's answer. Where the data names the sites, only an answer tells how many there are."""
        answers: dict[int, Scalars] = {}
        count = 1
        while len(answers) < count:
            self._nodes = {
                f"node {node}": node for node in self._wait_for_nodes(count) if node not in answers
            }
            replies = self.send([self.message(node, "query", SITE_CLIENT, {}) for node in self._nodes])
            answers |= {r.metadata.src_node_id: unpack_reply(r).metrics for r in replies if not r.has_error()}
            if roster := self._roster:
                absent = set(roster.sites).difference(answer["name"] for answer in answers.values())
                if absent <= {*roster.gone, *roster.audited}:
                    break
            _raise_refusals(replies)
            count = max(int(reply.metrics["sites"]) for reply in self.collect(replies, self._nodes).values())
        return answers

    def _wait_for_nodes(self, count: int) -> list[int]:
        deadline = time.monotonic() + NODE_WAIT_SECONDS
        while len(nodes := list(self.grid.get_node_ids())) < count:
            if time.monotonic() > deadline:
                raise JobError(
                    f"Only {len(nodes)} of Flower's nodes came up within {NODE_WAIT_SECONDS} seconds."
                )
            time.sleep(0.05)
        return nodes


def _raise_refusals(replies: Iterable[Message]) -> None:
    if refusals := {r.error.reason for r in replies if r.has_error() and r.error.code == REFUSED}:
        raise InputError(abridged(sorted(map(str, refusals)), 5, "\n"))
