"""One attempt at removing some sites, or a part of one: its record, and the stage of its model."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from pydantic import BaseModel

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.sites import ForgetSet, SiteRecord
from iff_fcu_app.core.store.audit_record import Audit, Outcome
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.files import write_record

RECORD = "request.json"


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def join_names(names: Sequence[str]) -> str:
    return " and ".join(names)


class ForgetSetRecord(BaseModel, frozen=True):
    selection: str  # a hash of what the request named, to know it again
    described: str
    part: ForgetSet
    removed: SiteRecord
    rest: SiteRecord  # the site without it


class RequestRecord(BaseModel, frozen=True):
    site: str  # in words; settings.unlearn.site has each name
    method: str
    choice: str | None = None  # why `auto` chose that method
    code: str | None = None  # the SHA-256 of the method's file, if that is the user's
    # Two traits of the method, so that nobody needs its code later. Older records have neither.
    planned_rounds: int | None = None  # the most that can follow its own step
    replaces_weights: bool | None = None
    reference: str  # the operator's
    received: datetime  # the site's first attempt
    served: datetime | None = None  # when its model became the current one
    purged: datetime | None = None
    model_before: str  # the SHA-256 of model.safetensors
    model_after: str | None = None
    collapse: str | None = None  # if the request was served all the same, the operator insisted
    remaining: dict[str, str]  # the other sites, with the digests of their data
    copies: tuple[str, ...] = ()  # the remaining sites that also hold some of its images
    changed: tuple[str, ...] = ()  # the sites whose data was no longer that of the training
    part: ForgetSetRecord | None = None
    settings: Settings
    audit: Audit | None = None
    earlier_audits: list[Outcome] = []


@dataclass(frozen=True)
class Request:
    record: RequestRecord
    checkpoint: CheckpointFolder

    @property
    def site(self) -> str:
        return self.record.site

    @property
    def leaving(self) -> tuple[str, ...]:
        return self.record.settings.leaving

    @property
    def rescored(self) -> CheckpointFolder:
        """For a part: the scores of the model from before, with the part told from its site."""
        return CheckpointFolder(self.checkpoint.folder / "before")

    @property
    def method(self) -> str:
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
        """Neither served, nor withheld for its collapse."""
        return not (self.record.served or self.record.collapse)

    def update_record(self, **changes: object) -> Self:
        record = self.record.model_copy(update=changes)
        write_record(self.checkpoint.folder / RECORD, record)
        return type(self)(record, self.checkpoint)

    @property
    def audits(self) -> list[Outcome]:
        latest = [Outcome.model_validate(self.record.audit.model_dump())] if self.record.audit else []
        return self.record.earlier_audits + latest

    def add_audit(self, audit: Audit) -> Self:
        return self.update_record(audit=audit, earlier_audits=self.audits)
