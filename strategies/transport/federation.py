"""Lets a Strategy address the sites by name. Flower's node ids stay inside this package."""

import base64
import copy
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.frozen import head_of
from iff_fcu_app.core.messages import (
    OF_PART,
    REFUSED,
    CallHeader,
    Kind,
    Reply,
    Scalars,
    copy_of_call,
    pack_call,
    state_of,
    to_record,
    unpack_reply,
    view_of,
)
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.sites import (
    DataChanges,
    ForgetSet,
    ForgetSetQuery,
    FoundSet,
    SiteRecord,
    SiteRegistry,
    tickets_in,
)
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.core.tasks.task import Task
from iff_fcu_app.core.weights import Weights
from strategies.transport import discovery, site_checks
from strategies.transport.retries import Fault, RetryingSender, raise_faults

SITE_CLIENT = "clients.site:SiteClient"
FORGET_SET_CLIENT = "clients.subset:ForgetSetClient"


class Federation:
    """The sites of one job, and the way to exchange messages with them.

    The constructor runs node discovery, so it waits for the nodes and asks each which site it is.

    Args:
        grid: Flower's connection to the nodes.
        settings: The job's settings, which every call carries.
        site_registry: The run's sites, or None in a run's first job.
        optional: The stored records of the sites that a quorum may begin without.

    Attributes:
        site_registry: The run's sites as the calls describe them, or None in a run's first job.
        names: The names of all the run's sites in their fixed order, including those that are gone.
        sites: The record of each site that takes part, by name. A part (a forget set) counts as a site while
            it is removed or audited.
        changes: How the data of each site that has answered differs from its assignment.
        filed: The requests that each real site has filed.
        phase: In a retraining, the phase of the training whose images the sites are to use.
        droppable: The sites whose failure does not stop the job. At first, those are the removed sites that
            are only being audited.
        classes: The names of the classes.
        devices: The descriptions of the devices that the sites compute on.
        share_limits: The most images that each real site consents to share as mixup samples.
        unlabelled: The real sites that do not consent to share those images' labels.
        spec: The model's architecture, once `for_model` has given it.
        markers: The label of each site's marker, once `for_model` has given them.
        have_backbone: The sites that are known to hold a frozen backbone. They are sent only a model's head.
        site_states: What each site's client keeps between calls, which only that site can decrypt.
    """

    def __init__(
        self,
        grid: Grid,
        settings: Settings,
        site_registry: SiteRegistry | None = None,
        optional: Mapping[str, SiteRecord] | None = None,
    ) -> None:
        self.grid = grid
        self.settings = settings
        self.spec: ModelSpec | None = None
        self.markers: Mapping[str, int] = {}
        self.have_backbone: set[str] = set()
        self.site_states: dict[str, bytes] = {}
        self.sites: dict[str, SiteRecord] = {}
        self.phase: int | None = None
        self.droppable = frozenset(site_registry.audited if site_registry else ())
        self.site_registry = _for_transport(site_registry, settings)
        self._sender = RetryingSender(grid, settings.compute)
        self._nodes: dict[str, int] = {}  # the node id of each site and part
        self._hosts: dict[str, str] = {}  # for each part that answers as a site, the site that holds it

        if settings.deployed:
            quorum = settings.compute.quorum if optional else 0
            answers = discovery.discover_real_sites(grid, settings, site_registry, quorum, self._ask)
        else:
            answers = discovery.discover_simulated_sites(grid, site_registry, self._ask)
        # A site that is gone answers without a record.
        present = {name: answer for name, (_, answer) in answers.items() if "record" in answer}

        self.names = site_registry.sites if site_registry else tuple(answers)
        self.sites = _site_records(self.names, present, optional or {})
        self.changes = {name: _changes_in(answer) for name, answer in present.items()}
        self.filed = {
            name: tickets_in(str(each["filed"])) for name, each in present.items() if "filed" in each
        }
        self._nodes = _node_ids([*self.sites, *answers], answers)
        self._absent = self.sites.keys() - present.keys()  # the sites that missed the last quorum exchange
        self.devices = sorted({str(answer["device"]) for answer in present.values()})
        self.share_limits = {
            name: int(answer["share-limit"]) for name, answer in present.items() if "share-limit" in answer
        }

        self.unlabelled = [name for name, answer in present.items() if not answer.get("share-labels", True)]
        classes = {name: tuple(json.loads(str(answer["classes"]))) for name, answer in present.items()}
        if settings.deployed and not site_registry:
            site_checks.check_classes(classes, settings.data.task)
            files = {name: str(answer["files"]) for name, answer in present.items()}
            site_checks.check_data(self.sites, files)
            warnings = {name: json.loads(str(each.get("warnings", "[]"))) for name, each in present.items()}
            site_checks.warn_of_data(self.sites, next(iter(classes.values())), warnings)
        self.classes = next(iter(classes.values()))

        if site_registry:
            self._add_parts([part for part in site_registry.parts if part.name in self.droppable])

    @property
    def bytes_sent(self) -> int:
        """The bytes of all calls and all replies so far."""
        return self._sender.bytes_sent

    @property
    def compute(self) -> float:
        """The images that the sites' models have processed so far. One without gradients counts a third."""
        return self._sender.compute

    def count_compute(self, images: float) -> None:
        """Add `images` to `compute`, for work that the server has done itself."""
        self._sender.compute += images

    def host_of(self, name: str) -> str:
        """Return the site that holds the part `name`, or `name` itself if that is a whole site."""
        return self._hosts.get(name, name)

    @property
    def task(self) -> Task:
        """The run's task, with its classes."""
        return find_task(self.settings.data.task, self.classes)

    def train_size(self, site: str) -> int:
        """Return the number of images that `site` trains on, which in a retraining depends on the phase."""
        record = self.sites[site]
        return record.train_size if self.phase is None else record.train_size_in(self.phase)

    def follow(self, site_registry: SiteRegistry, changed: Iterable[str] = ()) -> None:
        """Describe the run by `site_registry` from now on, and fetch the records of the `changed` sites."""
        self.site_registry = _for_transport(site_registry, self.settings)
        self._fetch_records(changed)
        in_order = [*(name for name in self.names if name in self.sites), *self.sites]
        self.sites = {name: self.sites[name] for name in in_order}

    def split_off_forget_sets(self, queries: Iterable[ForgetSetQuery]) -> list[FoundSet]:
        """Have sites find the parts that `queries` name, and return their answers.

        From then on, each part whose images are all there answers as a site of its own.
        """
        assert self.site_registry
        calls = (
            self.message(each.site, "query", FORGET_SET_CLIENT, {"query": each.model_dump_json()})
            for each in queries
        )
        found = [
            FoundSet.model_validate_json(str(each.metrics["found"])) for each in self.exchange(calls).values()
        ]
        self.site_registry = self.site_registry.with_parts(each.part for each in found)
        self._add_parts([each.part for each in found])
        return found

    def _add_parts(self, parts: Sequence[ForgetSet]) -> None:
        """Make `parts` addressable at their sites' nodes, and fetch the new records of them and the sites."""
        parts = [part for part in parts if part.site in self.sites]
        for part in parts:
            self._nodes[part.name] = self._nodes[part.site]
            self._hosts[part.name] = part.site
        self._fetch_records(name for part in parts for name in (part.site, part.name))

    def _fetch_records(self, names: Iterable[str]) -> None:
        for name, reply in self.exchange(
            self.message(name, "query", SITE_CLIENT, {}) for name in names
        ).items():
            if "record" in reply.metrics:
                self.sites[name] = SiteRecord.model_validate_json(str(reply.metrics["record"]))
                self.changes[name] = _changes_in(reply.metrics)

    def for_model(self, spec: ModelSpec, markers: Mapping[str, int]) -> Self:
        """Return the same sites, ready for messages about a model.

        A new run knows its model only once the sites have named their classes.

        Args:
            spec: The model's architecture and preprocessing.
            markers: The label of each site's marker, for the sites that plant one.
        """
        other = copy.copy(self)
        other.spec = spec
        other.markers = markers
        return other

    def afresh(self, settings: Settings) -> "Federation":
        """Discover the sites again under other `settings`, for a trial that changes what they hold."""
        site_registry = self.site_registry
        if site_registry and settings.sites.seed != self.settings.sites.seed:  # which asks for a new draw
            site_registry = site_registry.model_copy(update={"versions": {}, "inline": ""})
        other = Federation(self.grid, settings, site_registry)
        other.spec, other.markers, other.have_backbone = self.spec, self.markers, set(self.have_backbone)
        return other

    def with_droppable(self, sites: Iterable[str]) -> Self:
        """Return the same sites. A job that uses the result goes on if any of `sites` falls silent."""
        other = copy.copy(self)
        other.droppable = frozenset(sites)
        return other

    def with_settings(self, settings: Settings, without: Collection[str] = ()) -> Self:
        """Return the same sites under other `settings`, as for a trial, less the sites in `without`."""
        other = copy.copy(self)
        other.settings = settings
        other.sites = {site: record for site, record in self.sites.items() if site not in without}
        return other

    def message(
        self,
        site: str,
        kind: Kind,
        client: str,
        config: Scalars,
        arrays: Mapping[str, ArrayRecord] | None = None,
        options: dict[str, Any] | None = None,
        with_mods: bool = False,
    ) -> Message:
        """Return a call to one site, without sending it.

        Args:
            site: The name of a site, or of a part that answers as one.
            kind: Decides whether the client's `get_properties`, `fit` or `evaluate` answers.
            client: The client that the site is to build, as "module:Class".
            config: The `config` argument of that client's method.
            arrays: The sets of arrays to send, by name.
            options: The options of the Strategy that calls.
            with_mods: Whether the call passes through the mods in `train.mods`.
        """
        host = self.host_of(site)
        settings = self.settings
        site_registry = self.site_registry
        if settings.deployed:
            # A real site learns neither the request's reference nor the other sites' parts.
            settings = settings.changed("unlearn", reference="", received="", retrain_by="")
            if site_registry:
                site_registry = site_registry.seen_by(host)
        # The site checks its data against the record's digest, unless the call asks for a new record.
        asks_for_record = kind == "query" and client == SITE_CLIENT
        record = None if asks_for_record else self.sites.get(site)
        header = CallHeader(
            client=client,
            settings=settings,
            spec=self.spec,
            site_registry=site_registry,
            part=site if site in self._hosts else None,
            digest=record.digest if record else None,
            phase=self.phase,
            marker_label=self.markers.get(host),
            options=options or {},
            with_mods=with_mods,
        )
        arrays = arrays or {}
        # On a Ray cluster, each call may reach another machine.
        if host in self.have_backbone and not settings.compute.ray_address:
            arrays = {name: to_record(head_of(view_of(model))) for name, model in arrays.items()}
        state = b"" if client.startswith("clients.") else self.site_states.get(site, b"")  # ours keep none
        return pack_call(self._nodes[site], kind, header, config, arrays, state)

    def exchange(self, messages: Iterable[Message], like: Weights | None = None) -> dict[str, Reply]:
        """Send calls, wait for the replies, and return them by site, in the order of the calls.

        A droppable site that has failed is dropped, and is missing from the result.

        Args:
            messages: The calls, at most one for each site.
            like: If the replies are models, a model with the names, shapes and dtypes that they must have.

        Raises:
            IffFcuError: The reply of any other site is missing, or is an error.
        """
        replies, _ = self.send_with_quorum(messages, like, quorum=0)
        return {site: unpack_reply(reply) for site, reply in replies.items()}

    def send_with_quorum(
        self, messages: Iterable[Message], like: Weights | None, quorum: int
    ) -> tuple[dict[str, Message], list[str]]:
        """Send calls, and go on without the sites that fail, as long as enough others answer.

        Args:
            messages: The calls, at most one for each site.
            like: If the replies are models, a model with the names, shapes and dtypes that they must have.
            quorum: The fewest sites that must answer if all are called. For a sample it shrinks in
                proportion. With 0, a failure is treated as in `exchange`.

        Returns:
            The replies by site, in the order of the calls, and the names of the absent sites.

        Raises:
            IffFcuError: Too few sites have answered.
        """
        calls = self._by_site(messages)
        if quorum:
            replies, absent = self._deliver_to_quorum(
                calls, like, max(1, quorum * len(calls) // len(self.sites))
            )
        else:
            replies, absent = self._deliver_to_all(calls, like), []
        for site, reply in replies.items():
            if state := state_of(reply):
                self.site_states[site] = state
        return replies, absent

    def _deliver_to_all(
        self, calls: Sequence[tuple[str, Message]], like: Weights | None
    ) -> dict[str, Message]:
        replies = self._sender.deliver(calls, like, self.droppable)
        answers, faults = self._answers_and_faults(replies, dict(calls))
        for site in list(faults):
            if site in self.droppable:
                self.drop(site, faults.pop(site).text)
        raise_faults(faults)
        return answers

    def _deliver_to_quorum(
        self, calls: Sequence[tuple[str, Message]], like: Weights | None, quorum: int
    ) -> tuple[dict[str, Message], list[str]]:
        if self._absent:  # such a site may have come online since, so its node is looked up again
            self._nodes |= discovery.online(self.grid, self._absent)
            calls = [(site, copy_of_call(call, self._nodes[site])) for site, call in calls]
        # A site that was absent last time is not waited for again, unless there is no quorum without it.
        called_sites = dict(calls).keys()
        no_retry = self._absent if len(called_sites - self._absent) >= quorum else ()
        answers, faults = self._answers_and_faults(self._sender.deliver(calls, like, no_retry), called_sites)
        if len(answers) < quorum:
            sample = f" in a sample of {len(calls)}" if len(calls) < len(self.sites) else ""
            raise_faults(
                faults, f"That leaves {len(answers)} of the sites, and compute.quorum is {quorum}{sample}."
            )
        self._update_absent(answers.keys(), faults)
        return answers, list(faults)

    def _update_absent(self, answered: Collection[str], faults: Mapping[str, Fault]) -> None:
        """Count the sites with `faults` as absent, and tell the user which have left or come back."""
        for site, fault in faults.items():
            if site not in self._absent:
                events.note(f"{fault.text.removesuffix('.')}. The quorum goes on without it.")
        for site in sorted(self._absent.intersection(answered)):
            events.note(f"{site} is back.")
        self._absent = self._absent.difference(answered) | faults.keys()

    def drop(self, site: str, reason: str) -> None:
        """Go on without `site`, and tell the user the `reason`."""
        events.note(f"{reason.removesuffix('.')}. Going on without {site}.")
        self.sites.pop(site, None)

    def _answers_and_faults(
        self, replies: Iterable[Message], sites: Iterable[str]
    ) -> tuple[dict[str, Message], dict[str, Fault]]:
        """Return the good `replies` by site, and a fault for each of `sites` that has no good reply."""
        by_address = {(reply.metadata.src_node_id, reply.metadata.group_id): reply for reply in replies}
        answers: dict[str, Message] = {}
        faults: dict[str, Fault] = {}
        for site in sites:
            reply = by_address.get(self._address(site))
            if reply and not reply.has_error():
                answers[site] = reply
            else:
                faults[site] = self._sender.fault(site, reply)
        return answers, faults

    def _by_site(self, messages: Iterable[Message]) -> list[tuple[str, Message]]:
        """Pair each of the `messages` with the name of the site that it is addressed to."""
        names = {self._address(site): site for site in self._nodes}
        return [(names[call.metadata.dst_node_id, call.metadata.group_id], call) for call in messages]

    def _address(self, site: str) -> tuple[int, str]:
        """Return the node id of `site`, and the group id that tells a part from the site that holds it."""
        return self._nodes[site], OF_PART if site in self._hosts else ""

    def _ask(self, nodes: Mapping[str, int]) -> tuple[dict[str, Scalars], dict[str, Fault]]:
        """Ask the `nodes` to describe themselves, and return their answers and their faults by name."""
        self._nodes = dict(nodes)
        calls = [(name, self.message(name, "query", SITE_CLIENT, {})) for name in nodes]
        replies = self._sender.deliver(calls, None, self.droppable)
        answers, faults = self._answers_and_faults(replies, nodes)
        for name, fault in faults.items():
            if fault.code == REFUSED and not self.settings.deployed:
                # Simulated sites share their data, so a fault in it is not that of one node.
                faults[name] = Fault(fault.text.removeprefix(f"{name}: "), REFUSED)
        return {name: unpack_reply(reply).metrics for name, reply in answers.items()}, faults


def _changes_in(answer: Scalars) -> DataChanges:
    return DataChanges.model_validate_json(str(answer["changes"]))


def _for_transport(site_registry: SiteRegistry | None, settings: Settings) -> SiteRegistry | None:
    """Return `site_registry`, with its assignment inside if the sites may not see the run folder."""
    if not (site_registry and site_registry.versions and settings.compute.ray_address):
        return site_registry
    file = Path(site_registry.folder, f"{next(iter(site_registry.versions.values()))}.npz")
    inline = base64.b64encode(file.read_bytes()).decode() if file.exists() else ""
    return site_registry.model_copy(update={"inline": inline})


def _site_records(
    names: Iterable[str], present: Mapping[str, Scalars], optional: Mapping[str, SiteRecord]
) -> dict[str, SiteRecord]:
    """Return the records of the `present` and the `optional` sites, in the order of `names`."""
    records = dict(optional)
    for name, answer in present.items():
        records[name] = SiteRecord.model_validate_json(str(answer["record"]))
    return {name: records[name] for name in names if name in records}


def _node_ids(sites: Iterable[str], answers: discovery.Answers) -> dict[str, int]:
    """Return the node id of each of `sites`. Until a site shows up, it has a negative id that no node has."""
    node_ids = {}
    for number, site in enumerate(dict.fromkeys(sites), 1):
        node_ids[site] = answers[site][0] if site in answers else -number
    return node_ids
