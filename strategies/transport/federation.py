"""The sites, by name. Flower's node ids go no further than this, its courier and its roll call."""

import copy
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.messages import (
    OF_PART,
    REFUSED,
    CallHeader,
    Kind,
    Reply,
    Scalars,
    copy_of_call,
    pack_call,
    unpack_reply,
)
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.sites import ForgetSet, ForgetSetQuery, SiteRecord, SiteRegistry
from iff_fcu_app.core.weights import Weights
from strategies.transport import discovery, site_checks
from strategies.transport.retries import Fault, RetryingSender, raise_faults

SITE_CLIENT = "clients.site:SiteClient"


class Federation:
    def __init__(
        self,
        grid: Grid,
        settings: Settings,
        site_registry: SiteRegistry | None = None,
        optional: Mapping[str, SiteRecord] | None = None,
    ) -> None:
        """Ask the nodes who they are. A quorum may begin without some of the `optional` sites."""
        self.grid, self.settings, self._site_registry = grid, settings, site_registry
        self.spec: ModelSpec | None = None
        self.markers: Mapping[str, int] = {}
        self.sites: dict[str, SiteRecord] = {}
        self.droppable = frozenset(
            site_registry.audited if site_registry else ()
        )  # removed, so their silence stops nothing
        self._sender = RetryingSender(grid, settings.compute)
        self._hosts: dict[str, str] = {}  # the site of a part that answers
        if settings.deployed:
            quorum = settings.compute.quorum if optional else 0
            answers = discovery.discover_real_sites(grid, settings, site_registry, quorum, self._ask)
        else:
            answers = discovery.discover_simulated_sites(grid, site_registry, self._ask)
        present = {name: answer for name, (_, answer) in answers.items() if "record" in answer}
        self.names = site_registry.sites if site_registry else tuple(answers)
        records = {name: SiteRecord.model_validate_json(str(a["record"])) for name, a in present.items()}
        records = dict(optional or {}) | records
        self.sites = {name: records[name] for name in self.names if name in records}
        # A site that has not shown up has an id that no node has, until it does.
        self._nodes = {n: answers[n][0] if n in answers else -i for i, n in enumerate(self.sites, 1)}
        self._absent = self.sites.keys() - present.keys()  # from the last exchange under a quorum
        self.devices = sorted({str(answer["device"]) for answer in present.values()})
        self.share_limits = {
            name: int(answer["share-limit"]) for name, answer in present.items() if "share-limit" in answer
        }
        classes = {name: tuple(json.loads(str(answer["classes"]))) for name, answer in present.items()}
        if settings.deployed and not site_registry:
            site_checks.check_classes(classes)
            site_checks.check_data(
                self.sites, {name: str(answer["files"]) for name, answer in present.items()}
            )
        self.classes = next(iter(classes.values()))
        for part in site_registry.parts if site_registry else ():
            if part.name in self.droppable:
                self._meet(part)

    @property
    def bytes_sent(self) -> int:
        """Both ways."""
        return self._sender.bytes_sent

    def split_off_forget_set(self, query: ForgetSetQuery) -> ForgetSet | None:
        """From now on, that part answers as a site of its own. None if nothing of it is left."""
        assert self._site_registry
        site, config = query.site, {"query": query.model_dump_json()}
        call = self.message(site, "query", "clients.subset:ForgetSetClient", {**config})
        if not (answer := self.exchange([call])[site].metrics):
            return None
        self._site_registry = self._site_registry.with_part(
            part := ForgetSet.model_validate_json(str(answer["part"]))
        )
        self._meet(part)
        return part

    def _meet(self, part: ForgetSet) -> None:
        self._nodes[part.name], self._hosts[part.name] = self._nodes[part.site], part.site
        calls = (self.message(name, "query", SITE_CLIENT, {}) for name in (part.site, part.name))
        for name, reply in self.exchange(calls).items():
            if "record" in reply.metrics:
                self.sites[name] = SiteRecord.model_validate_json(str(reply.metrics["record"]))

    def for_model(self, spec: ModelSpec, markers: Mapping[str, int]) -> Self:
        """Return the same sites, ready for messages about a model.

        A new run knows its model only once the sites have named their classes.

        Args:
            spec: The model's architecture and preprocessing.
            markers: The label of each site's marker, for the sites that plant one.
        """
        other = copy.copy(self)
        other.spec, other.markers = spec, markers
        return other

    def with_droppable(self, sites: Iterable[str]) -> Self:
        """Return the same sites. A job that uses the result goes on if any of `sites` falls silent."""
        other = copy.copy(self)
        other.droppable = frozenset(sites)
        return other

    def with_settings(self, settings: Settings, without: Collection[str] = ()) -> Self:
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
        host, settings, site_registry = self._hosts.get(site, site), self.settings, self._site_registry
        if settings.deployed:
            settings, site_registry = (
                settings.changed("unlearn", reference=""),
                site_registry and site_registry.seen_by(host),
            )
        record = None if (kind, client) == ("query", SITE_CLIENT) else self.sites.get(site)
        header = CallHeader(
            client=client,
            settings=settings,
            spec=self.spec,
            site_registry=site_registry,
            part=site if site in self._hosts else None,
            digest=record.digest if record else None,
            marker_label=self.markers.get(host),
            options=options or {},
        )
        return pack_call(self._nodes[site], kind, header, config, arrays or {})

    def exchange(self, messages: Iterable[Message], like: Weights | None = None) -> dict[str, Reply]:
        """If the replies are models, they must be `like` this one."""
        calls = self._by_site(messages)
        return self.collect(self._sender.deliver(calls, like, self.droppable), dict(calls))

    def send_with_quorum(
        self, messages: Iterable[Message], like: Weights | None, quorum: int
    ) -> tuple[list[Message], list[str]]:
        """The replies, and the sites that a quorum goes on without."""
        calls = self._by_site(messages)
        if not quorum:
            return self._sender.deliver(calls, like, self.droppable), []
        if self._absent:
            self._nodes |= discovery.online(self.grid, self._absent)
            calls = [(site, copy_of_call(call, self._nodes[site])) for site, call in calls]
        # A site that was absent last time is not waited for again, unless there is no quorum without it.
        no_retry = self._absent if len(dict(calls).keys() - self._absent) >= quorum else ()
        replies = self._sender.deliver(calls, like, no_retry)
        _, faults = self._sorted(replies, dict(calls))
        if (count := len(dict(calls)) - len(faults)) < quorum:
            raise_faults(faults, f"That leaves {count} of the sites, and compute.quorum is {quorum}.")
        for site in (site for site in faults if site not in self._absent):
            events.note(f"{faults[site].text.removesuffix('.')}. The quorum goes on without it.")
        for site in sorted(self._absent - faults.keys()):
            events.note(f"{site} is back.")
        self._absent = set(faults)
        return [reply for reply in replies if not reply.has_error()], list(faults)

    def collect(self, replies: Iterable[Message], sites: Iterable[str]) -> dict[str, Reply]:
        """One reply from each of `sites`, in that order. A missing or failed one stops the job."""
        answers, faults = self._sorted(replies, sites)
        for site in [site for site in faults if site in self.droppable]:
            self.drop(site, faults.pop(site).text)
        raise_faults(faults)
        return {site: unpack_reply(reply) for site, reply in answers.items()}

    def drop(self, site: str, reason: str) -> None:
        events.note(f"{reason.removesuffix('.')}. Going on without {site}.")
        self.sites.pop(site, None)

    def _sorted(
        self, replies: Iterable[Message], sites: Iterable[str]
    ) -> tuple[dict[str, Message], dict[str, Fault]]:
        by_address = {(reply.metadata.src_node_id, reply.metadata.group_id): reply for reply in replies}
        by_site = {site: by_address.get(self._address(site)) for site in sites}
        answers = {site: reply for site, reply in by_site.items() if reply and not reply.has_error()}
        return answers, {s: self._sender.fault(s, reply) for s, reply in by_site.items() if s not in answers}

    def _by_site(self, messages: Iterable[Message]) -> list[tuple[str, Message]]:
        names = {self._address(site): site for site in self._nodes}
        return [(names[call.metadata.dst_node_id, call.metadata.group_id], call) for call in messages]

    def _address(self, site: str) -> tuple[int, str]:
        return self._nodes[site], OF_PART if site in self._hosts else ""

    def _ask(self, nodes: Mapping[str, int]) -> tuple[dict[str, Scalars], dict[str, Fault]]:
        self._nodes = dict(nodes)
        calls = [(name, self.message(name, "query", SITE_CLIENT, {})) for name in nodes]
        answers, faults = self._sorted(self._sender.deliver(calls, None, self.droppable), nodes)
        for name, fault in faults.items():
            if fault.code == REFUSED and not self.settings.deployed:  # they share the data, and its fault
                faults[name] = Fault(fault.text.removeprefix(f"{name}: "), REFUSED)
        return {name: unpack_reply(reply).metrics for name, reply in answers.items()}, faults
