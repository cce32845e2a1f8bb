"""One model of a comparison: what it was made from, and its record."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from iff_fcu_app.core.config import Settings, short_name
from iff_fcu_app.core.store.audit_record import Audit
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.files import read_record, write_record
from iff_fcu_app.core.store.run_folder import RunFolder


class TrialRecord(BaseModel, frozen=True):
    settings: Settings
    diverged: str | None = None
    collapse: str | None = None
    audit: Audit | None = None


@dataclass(frozen=True)
class Variant:
    """One row of the table."""

    settings: Settings
    varied: dict[str, Any]
    code: str | None
    own_training: bool  # it cannot start from the run's Origin


@dataclass(frozen=True)
class Trial:
    variant: Variant
    settings: Settings  # with its seed and its site
    remaining: dict[str, str]  # with the digests of their data
    source: RunFolder  # the run itself, or one inside it that has another seed or training
    before: CheckpointFolder
    checkpoint: CheckpointFolder
    skipped: str | None

    @property
    def site(self) -> str:
        return self.settings.leaving[0]

    @property
    def method(self) -> str:
        return short_name(self.settings.unlearn.method)

    def record(self) -> TrialRecord | None:
        file = self.checkpoint.folder / "trial.json"
        return read_record(file, TrialRecord) if file.exists() else None

    def write(self, record: TrialRecord) -> None:
        write_record(self.checkpoint.folder / "trial.json", record)

    def pending(self) -> bool:
        if self.skipped or not (record := self.record()):
            return not self.skipped
        return not record.diverged and record.settings.audit != self.settings.audit
