"""One model of a comparison: what it was made from, and its record."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from iff_fcu_app.core.config import Settings, StoredSettings, short_name
from iff_fcu_app.core.store.audit_record import Audit
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.files import read_record, write_record
from iff_fcu_app.core.store.run_folder import RunFolder


class TrialRecord(BaseModel, frozen=True):
    """The content of trial.json, which records how a trial ended.

    Attributes:
        settings: The settings with which the trial was made and audited.
        diverged: The error's message, if the model got NaN or infinite values.
        collapse: How the model collapsed, if it did.
        audit: The model's audit, unless it diverged.
    """

    settings: StoredSettings
    diverged: str | None = None
    collapse: str | None = None
    audit: Audit | None = None


@dataclass(frozen=True)
class Variant:
    """One method with one choice of settings, which makes one row of a comparison's table.

    Attributes:
        settings: The settings, before a seed and a leaving site are chosen.
        varied: The values of the keys that a sweep varies.
        code: The SHA-256 of the method's file, if the method is a user's own.
        own_training: Whether the method needs another training, and so cannot start from the run's Origin.
    """

    settings: Settings
    varied: dict[str, Any]
    code: str | None
    own_training: bool


@dataclass(frozen=True)
class Trial:
    """One variant, tried with one seed and one leaving site.

    Attributes:
        variant: The row of the table that the trial counts towards.
        settings: The variant's settings, with the trial's seed and site.
        remaining: The remaining sites, with the digests of their data.
        source: The run that the trial starts from. That is the run itself, or a run inside it that has
            another seed or training.
        before: The folder of the model that the trial starts from.
        checkpoint: The folder of the trial's own model.
        skipped: The reason why the trial cannot be made, if one of the method's needs is not met.
    """

    variant: Variant
    settings: Settings
    remaining: dict[str, str]
    source: RunFolder
    before: CheckpointFolder
    checkpoint: CheckpointFolder
    skipped: str | None

    @property
    def site(self) -> str:
        """The name of the leaving site."""
        return self.settings.leaving[0]

    @property
    def method(self) -> str:
        """The method's name, without the folder of a user's file."""
        return short_name(self.settings.unlearn.method)

    def record(self) -> TrialRecord | None:
        """Return the trial's record, or None if the trial has not ended yet."""
        file = self.checkpoint.folder / "trial.json"
        return read_record(file, TrialRecord) if file.exists() else None

    def write(self, record: TrialRecord) -> None:
        """Store `record` as the trial's record."""
        write_record(self.checkpoint.folder / "trial.json", record)

    def pending(self) -> bool:
        """Return whether the trial has still to be made, or to be audited again with other settings."""
        if self.skipped:
            return False
        record = self.record()
        if record is None:
            return True
        return not record.diverged and record.settings.audit != self.settings.audit
