"""One model of a comparison: what it was made from, and its record."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from iff_fcu_app.core.config import Settings, StoredSettings, short_name
from iff_fcu_app.core.sites import ForgetSetQuery
from iff_fcu_app.core.store.audit_record import Audit, Basis
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.files import read_record, write_record
from iff_fcu_app.core.store.run_folder import RunFolder


class TrialRecord(BaseModel, frozen=True):
    """The content of trial.json, which records how a trial ended.

    Attributes:
        settings: The settings with which the trial was made and audited. They name the sites and parts that
            left.
        diverged: The error's message, if the model got NaN or infinite values.
        collapse: How the model collapsed, if it did.
        audit: The model's audit, unless it diverged.
        remaining: The remaining sites, with the digests of their data without the parts.
        retrains_basis: Whether the records prove that the retrains never saw the removed images.
        metric_code: The SHA-256 of the file of each of the user's metrics, by the metric's name.
        metrics: Their values for the model from before, for the trial's model, and then for each retrain.
    """

    settings: StoredSettings
    diverged: str | None = None
    collapse: str | None = None
    audit: Audit | None = None
    remaining: dict[str, str] = {}
    retrains_basis: Basis | None = None
    metric_code: dict[str, str | None] = {}
    metrics: list[dict[str, float]] = []


@dataclass(frozen=True)
class Removal:
    """What a trial removes.

    Attributes:
        name: What the table calls it. It names no patient and no file.
        site: The site that leaves or loses a part. It is empty if every site loses one.
        query: What leaves the site, or None if all of it does.
    """

    name: str
    site: str
    query: ForgetSetQuery | None = None


@dataclass(frozen=True)
class Variant:
    """One method with one choice of settings, which makes one row of a comparison's table.

    Attributes:
        settings: The settings, before a seed and a removal are chosen.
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
    """One variant, tried with one seed and one removal.

    Attributes:
        variant: The row of the table that the trial counts towards.
        removal: What the trial removes.
        settings: The variant's settings, with the trial's seeds, and the removal's name as the leaving site.
        remaining: The sites that do not leave whole, with the digests of their data in the run.
        reference: The run whose training the retrains repeat. That is the run itself or, if the trial has
            another partition, a run inside it.
        source: The run that the trial starts from. That is `reference`, or a run with another seed or
            training.
        before: The folder of the model that the trial starts from.
        rescored: The folder with that model's scores, in which any parts are apart from their sites.
        checkpoint: The folder of the trial's own model.
        retrains_folder: The folder of the retrains that the trial is audited against.
        metric_code: The SHA-256 of the file of each of the user's metrics, by the metric's name.
        skipped: The reason why the trial cannot be made, if one of the method's needs is not met.
    """

    variant: Variant
    removal: Removal
    settings: Settings
    remaining: dict[str, str]
    reference: RunFolder
    source: RunFolder
    before: CheckpointFolder
    rescored: CheckpointFolder
    checkpoint: CheckpointFolder
    retrains_folder: Path
    metric_code: dict[str, str | None]
    skipped: str | None

    @property
    def scenario(self) -> tuple[Removal, int]:
        """The removal and the partition's seed. Trials that agree in both share their sites and retrains."""
        return self.removal, self.settings.sites.seed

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
        """Return whether the trial has still to be made, or to be audited or measured in another way."""
        if self.skipped:
            return False
        record = self.record()
        if record is None:
            return True
        is_current = (record.settings.audit, record.metric_code) == (self.settings.audit, self.metric_code)
        return not (record.diverged or is_current)
