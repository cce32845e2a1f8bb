"""One attempt at removing some sites, or a forget set within one: its record, and its model's folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Self

from pydantic import BaseModel

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import StoredSettings
from iff_fcu_app.core.sites import Assignments, ForgetSet, Share, SiteRecord
from iff_fcu_app.core.store.audit_record import Audit, Basis, Outcome
from iff_fcu_app.core.store.chain import write_on_record
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.files import as_json

RECORD = "request.json"


def join_names(names: Sequence[str]) -> str:
    """Return the sites' `names` as one phrase, such as "Graz and Leeds"."""
    return " and ".join(names)


class ForgetSetRecord(BaseModel, frozen=True):
    """What a request's record says about the forget set that it removes.

    Attributes:
        selection: A hash of the patients, images and classes that were named, to recognise a repeated
            request. A purge erases it.
        described: That selection in words.
        part: The forget set, as its site made it.
        removed: The digest and the counts of the removed images.
        rest: The digest and the counts of the site without them.
        covered_by: The sites and parts with which some of the named images had left before.
        look_alikes: The number of the site's other patients whose IDs look like the named ones.
        unverified: Whether a patient was named whose rows had gone before the site had an assignment.
        discarded: Whether a further training that was discarded has trained on a named patient.
    """

    selection: str
    described: str
    part: ForgetSet
    removed: SiteRecord
    rest: SiteRecord
    look_alikes: int = 0
    covered_by: tuple[str, ...] = ()
    unverified: bool = False
    discarded: bool = False

    @property
    def may_be_trained_on(self) -> bool:
        """Whether any of its images may be in the weights."""
        return self.unverified or self.removed.train_size > 0

    @property
    def is_personal(self) -> bool:
        """Whether it names patients or single images, so that their classes may be somebody's diagnosis."""
        return "patient" in self.described.partition("the class")[0] or "listed image" in self.described


class Filing(Share, frozen=True):
    """One of the requests in a table of requests, or one that a site has filed. Several share one model.

    Attributes:
        reference: The reference that it came with.
        received: When it was received.
        sites: The sites at which it names patients.
        tickets: The tickets, if sites have filed it.
    """

    reference: str
    received: datetime
    sites: tuple[str, ...]
    tickets: tuple[str, ...] = ()


class RequestRecord(BaseModel, frozen=True):
    """The content of request.json, which records one attempt at a request.

    Attributes:
        site: What leaves, as one phrase. `settings.unlearn.site` has the single names.
        method: The method that was applied.
        choice: Why `auto` chose that method.
        code: The SHA-256 of the method's file, if the method is a user's own.
        planned_rounds: The most rounds that can follow the method's own step. It is stored so that nobody
            needs the method's code later. Older records lack it.
        replaces_weights: Whether the history no longer describes the model that the method leaves. It is
            stored for the same reason, and older records lack it too.
        basis: Whether the removal is exact or approximate. Older records lack it.
        reference: The operator's own text, from `--reference`.
        received: When the request was received or, if nobody has said, when the first attempt was made.
        retrain_by: The day by which an approximate removal is to be made exact.
        held: Whether the finished model waits for the operator's approval.
        served: When the request's model became the current one.
        purged: When the stale files were purged.
        model_before: The SHA-256 of model.safetensors before the request.
        model_after: The SHA-256 of the unlearned model.
        collapse: How the model collapsed, if it did. If it was served all the same, the operator insisted.
        remaining: The remaining sites, with the digests of their data.
        copies: The remaining sites that held copies of some of the removed images.
        changed: The sites whose data was no longer that of the training.
        shrunk: Those of them that had only lost images.
        sites: The new record of each remaining site whose data has changed, or that has left copies out.
        assignments: What the request has changed in the sites' assignments.
        only_scoring: The leaving sites that never had a training image.
        screened: Whether the fingerprints of all the removed pictures are known, so that new data is checked.
        settles: Whether an exact method runs because an earlier removal of the same images was approximate.
        filings: The single requests, if they have come from a table or from the sites.
        part: The forget set, if the request removes only some of a site's images.
        further_parts: The forget sets at other sites, if it removes more than one.
        classes: The classes that the request removes from every site, if that is what it does.
        settings: The request's settings.
        audit: The latest audit.
        earlier_audits: The outcomes of the audits before it, oldest first.
    """

    site: str
    method: str
    choice: str | None = None
    code: str | None = None
    planned_rounds: int | None = None
    replaces_weights: bool | None = None
    basis: Basis | None = None
    reference: str
    received: datetime
    retrain_by: date | None = None
    held: bool = False
    served: datetime | None = None
    purged: datetime | None = None
    model_before: str
    model_after: str | None = None
    collapse: str | None = None
    remaining: dict[str, str]
    copies: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    shrunk: tuple[str, ...] = ()
    sites: dict[str, SiteRecord] = {}
    assignments: Assignments = Assignments()
    only_scoring: tuple[str, ...] = ()
    screened: bool = False
    settles: bool = False
    filings: tuple[Filing, ...] = ()
    part: ForgetSetRecord | None = None
    further_parts: tuple[ForgetSetRecord, ...] = ()
    classes: tuple[str, ...] = ()
    settings: StoredSettings
    audit: Audit | None = None
    earlier_audits: list[Outcome] = []

    @property
    def parts(self) -> tuple[ForgetSetRecord, ...]:
        """All the forget sets that the request removes. Whole sites may leave beside them."""
        return (self.part, *self.further_parts) if self.part else ()

    @property
    def hosts(self) -> dict[str, str]:
        """The site that each of the forget sets belongs to, by the forget set's name."""
        return {each.part.name: each.part.site for each in self.parts}

    @property
    def described(self) -> str | None:
        """What the request has selected, in words, or None if it just names whole sites."""
        if self.classes:
            return f"every site's images of the {self.site}"
        if self.further_parts:
            return "; ".join(f"{each.described} at {each.part.site}" for each in self.parts)
        return self.part.described if self.part else None

    @property
    def covered_by(self) -> tuple[str, ...]:
        """The sites and parts with which some of the named images had left before."""
        return tuple(name for forget_set in self.parts for name in forget_set.covered_by)

    @property
    def untrained(self) -> tuple[str, ...]:
        """The names of the sites and forget sets that have taught the model nothing."""
        return (*self.only_scoring, *(each.part.name for each in self.parts if not each.may_be_trained_on))

    @property
    def gained(self) -> tuple[str, ...]:
        """The sites whose changed data may have held images that the run did not know."""
        return tuple(site for site in self.changed if site not in self.shrunk)

    @property
    def has_training_images(self) -> bool:
        """Whether any of the removed images may be in the weights. If none is, no method runs.

        A solved head owes its temperature to the validation images, so it is solved again in any case. A
        class may be in the weights through images that earlier requests have removed approximately.
        """
        if self.classes or self.settles or self.settings.model.freeze:
            return True
        if not self.part:
            return not self.only_scoring or self.only_scoring != self.settings.leaving
        return any(forget_set.may_be_trained_on for forget_set in self.parts)


@dataclass(frozen=True)
class Request:
    """One attempt at a request, as the run folder holds it.

    Attributes:
        record: What was asked for, and what came of it.
        checkpoint: The folder that holds the record and the unlearned model.
    """

    record: RequestRecord
    checkpoint: CheckpointFolder

    @property
    def site(self) -> str:
        """What leaves, as one phrase for a message."""
        return self.record.site

    @property
    def leaving(self) -> tuple[str, ...]:
        """The names of the leaving sites and forget sets."""
        return self.record.settings.leaving

    @property
    def number(self) -> int:
        """The attempt's place among all attempts in the run, from 1."""
        return int(self.checkpoint.folder.name)

    @property
    def rescored(self) -> CheckpointFolder:
        """The folder with the earlier model's scores, in which the forget set is apart from its site."""
        return CheckpointFolder(self.checkpoint.folder / "before")

    @property
    def method(self) -> str:
        """The name of the method that was applied."""
        return self.record.method

    @property
    def replaces_weights(self) -> bool:
        """Whether the training's history has stopped describing the model with this request."""
        if self.record.replaces_weights is None:
            return bool(registry.recorded_method(self.method).replaces_weights)
        return self.record.replaces_weights

    def planned_rounds(self, further: Sequence[int]) -> int:
        """Return the most rounds that it can take, given the rounds of each `further` training before it."""
        if self.record.planned_rounds is None:
            phases = registry.recorded_method(self.method).planned_phases(self.record.settings, further)
            return sum(phase.rounds for phase in phases)
        return self.record.planned_rounds

    @property
    def open(self) -> bool:
        """Whether the attempt is neither served, nor withheld because its model collapsed."""
        return not (self.record.served or self.record.collapse)

    def update_record(self, event: str = "changed", promotes: bool = False, **changes: object) -> Self:
        """Write the record with `changes` to its fields, and return the request with that new record.

        `event` says in the chain what has happened to the request. With `promotes`, its model is the current.
        """
        record = self.record.model_copy(update=changes)
        file = self.checkpoint.folder / RECORD
        write_on_record(file, as_json(record), f"request {self.number} {event}", promotes=promotes)
        return type(self)(record, self.checkpoint)

    @property
    def audits(self) -> list[Outcome]:
        """The outcomes of all the request's audits, oldest first."""
        outcomes = list(self.record.earlier_audits)
        if self.record.audit:
            outcomes.append(Outcome.model_validate(self.record.audit.model_dump()))
        return outcomes

    def add_audit(self, audit: Audit) -> Self:
        """Record `audit` as the latest one, and return the updated request."""
        return self.update_record(f"audited: {audit.verdict}", audit=audit, earlier_audits=self.audits)
