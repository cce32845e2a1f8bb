"""The folder in which one model is made and kept, such as Origin, a request's model or a retrain."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from safetensors import safe_open

from iff_fcu_app.core.metrics import StoredConfusion
from iff_fcu_app.core.sites import Assignments, SiteRecord
from iff_fcu_app.core.store.chain import HEAD_RECORD, MODEL, RESULT, write_on_record
from iff_fcu_app.core.store.files import (
    as_json,
    file_digest,
    read_record,
    read_weights,
    read_with_checksum,
    reading,
    write_bytes,
    write_record,
    write_weights,
    write_with_checksum,
    writing,
)
from iff_fcu_app.core.store.history import UpdateSums
from iff_fcu_app.core.store.ridge_sums import Contribution, HeadRecord
from iff_fcu_app.core.weights import Weights

# These keys are among a model's `details` if its method has had a leaving site train on the removed images,
# or has read that site's updates in order to subtract them.
SITE_TRAINED, UPDATES_READ = "leaving_site_trained", "leaving_updates_read"
# This one is, if the method has stopped on a membership signal from some of the leaving site's images.
MEMBERSHIP_READ = "leaving_membership_auc"
HISTORY = "history"
STATE = ".state"  # among a checkpoint's arrays. No name of a model's array begins with a dot
START_AGAIN = (
    "Restore it from a copy of the run folder, or delete it, and the same command makes that model again."
)


class Progress(BaseModel, frozen=True):
    """How far the making of a model has come.

    Attributes:
        rounds: The number of finished rounds.
        seconds: The time spent so far.
        bytes_sent: The size of the messages so far, in both directions. Older checkpoints did not count it.
        compute: The images that models have processed so far. One without gradients counts a third. Older
            checkpoints did not count it.
        forget_rounds: The number of finished rounds of a method's own step, which come before `rounds`.
        forgetting: Whether that step is still under way.
        details: What the method measured before its rounds.
        absent: For each site, the rounds in which a quorum went on without it.
    """

    rounds: int = 0
    seconds: float = 0
    bytes_sent: int | None = None
    compute: float | None = None
    forget_rounds: int = 0
    forgetting: bool = False
    details: dict[str, float] = {}
    absent: dict[str, list[int]] = {}

    @property
    def steered(self) -> bool:
        """Whether the method has pushed against the removed images, so that it may have overshot."""
        return SITE_TRAINED in self.details or UPDATES_READ in self.details

    @property
    def stopped_on_membership(self) -> bool:
        """Whether some of the leaving site's images have told the method when to stop."""
        return MEMBERSHIP_READ in self.details

    def after_round(self, absent: Sequence[str], earlier_rounds: int) -> "Progress":
        """Return the progress after one more round.

        Args:
            absent: The sites that a quorum went on without in that round.
            earlier_rounds: The rounds of training before this folder's first one.
        """
        number = self.rounds + 1
        missed = {site: [*self.absent.get(site, ()), earlier_rounds + number] for site in absent}
        return self.model_copy(update={"rounds": number, "absent": self.absent | missed})


class Result(Progress, frozen=True):
    """The progress of a finished model, with its scores.

    Attributes:
        evaluation: The model's confusion matrices, by site and then by split.
        central: Its confusion matrix on the central test set, if the run has one.
    """

    evaluation: dict[str, dict[str, StoredConfusion]]
    central: StoredConfusion | None = None


class Addition(BaseModel, frozen=True):
    """The content of training.json, which records the data that a further training has accepted.

    Attributes:
        sites: The new record of each site that has joined, or whose data has changed.
        assignments: Their assignments from then on.
    """

    sites: dict[str, SiteRecord]
    assignments: Assignments


class CheckpointFolder:
    """The files of one model: its latest checkpoint while it is being made, and then the finished model.

    Args:
        folder: Where the files lie. It is created when the first one is written.

    Attributes:
        sums: The sites' summed updates that lead to this model, if they are kept.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sums = UpdateSums(folder / HISTORY)
        self._unfinished = folder / "checkpoint.safetensors"
        self._log = folder / "rounds.jsonl"
        self._forget_log = folder / "forget-rounds.jsonl"
        self._model = folder / MODEL
        self._result = folder / RESULT
        self._head = folder / HEAD_RECORD
        self._addition = folder / "training.json"

    @property
    def finished(self) -> bool:
        """Whether the model has been finished and scored."""
        return self._result.exists()

    def result(self) -> Result:
        """Return the finished model's scores and costs."""
        return read_record(self._result, Result)

    def model(self) -> Weights:
        """Return the finished model's weights."""
        return read_weights(self._model)

    def array_names(self) -> list[str]:
        """Return the names of the finished model's arrays, without loading the arrays."""
        with reading(self._model), safe_open(self._model, "numpy") as file:
            return list(file.keys())

    def digest(self) -> str:
        """Return the SHA-256 of the finished model's file."""
        with reading(self._model):
            return file_digest(self._model)

    @property
    def has_model(self) -> bool:
        """Whether the finished model's file is there. A purge deletes that file, and keeps the result."""
        return self._model.exists()

    def head_record(self) -> HeadRecord:
        """Return what the head was solved from, in a run with a frozen backbone."""
        return read_record(self._head, HeadRecord)

    def contributions(self) -> dict[str, Contribution]:
        """Return what each site has contributed to the head, or nothing if no solved head is on record."""
        return self.head_record().sites if self._head.exists() else {}

    def save_head_record(self, record: HeadRecord) -> None:
        """Write what the head was solved from. This comes before `finish`."""
        write_record(self._head, record)

    def further_training(self, to_round: int) -> "CheckpointFolder":
        """Return the folder for this model's further training up to round `to_round`.

        It lies inside this folder, so that the two are purged together.
        """
        return CheckpointFolder(self.folder / "more" / str(to_round))

    def addition(self) -> Addition | None:
        """Return the new data that this further training has accepted, if it has accepted any."""
        return read_record(self._addition, Addition) if self._addition.exists() else None

    def save_addition(self, addition: Addition, event: str = "new data accepted") -> None:
        """Record the new data of this further training, with this `event` in the chain."""
        write_on_record(self._addition, as_json(addition), event)

    @property
    def held(self) -> "CheckpointFolder":
        """The folder in which this further training's model waits, until it may become the current one."""
        return CheckpointFolder(self.folder / "held")

    def further(self) -> list["CheckpointFolder"]:
        """Return the folder of each further training that has begun, in order."""
        ends = sorted(int(path.name) for path in self.folder.glob("more/*") if path.name.isdecimal())
        return [self.further_training(end) for end in ends]

    def latest_model(self) -> "CheckpointFolder":
        """Return the folder of this model's last finished further training, or this folder if it has none."""
        for checkpoint in reversed(self.further()):
            if checkpoint.finished:
                return checkpoint
        return self

    def continue_from(self, finished: "CheckpointFolder") -> None:
        """Take the model and the log of a shorter, `finished` training as this folder's checkpoint."""
        write_bytes(self._log, finished._log.read_bytes())
        self.save(finished.model(), Progress.model_validate(finished.result().model_dump()))

    def log(self) -> list[dict[str, float]]:
        """Return the logged values of each round. A line that an interruption has cut is left out."""
        with reading(self._log):
            lines = self._log.read_text().split("\n")[:-1] if self._log.exists() else []
            return [dict(json.loads(line)) for line in lines]

    def progress(self) -> Progress | None:
        """Return how far the model has come, or None if it has no checkpoint yet."""
        if not self.finished:
            # A running job may finish the model, and remove the checkpoint, at this very moment.
            with (
                reading(self._unfinished, START_AGAIN),
                suppress(FileNotFoundError),
                safe_open(self._unfinished, "numpy") as file,
            ):
                return Progress.model_validate_json(file.metadata()["progress"])
        return self.result() if self.finished else None

    def resume(self) -> tuple[Weights, Progress, bytes] | None:
        """Return the last checkpoint's weights, progress and state, or None if there is no checkpoint.

        Rounds that were logged after that checkpoint are dropped from the logs, since they will run again.
        """
        progress = self.progress()
        if progress is None:
            self._cut_logs(Progress())
            return None
        weights = read_with_checksum(self._unfinished, START_AGAIN)
        state = weights.pop(STATE).tobytes() if STATE in weights else b""
        self._cut_logs(progress)
        return weights, progress, state

    def _cut_logs(self, progress: Progress) -> None:
        """Keep only the lines of the rounds that `progress` counts."""
        for log, rounds in ((self._log, progress.rounds), (self._forget_log, progress.forget_rounds)):
            if log.exists():
                write_bytes(log, b"".join(log.read_bytes().splitlines(keepends=True)[:rounds]))

    def log_round(self, progress: Progress, metrics: Mapping[str, object]) -> None:
        """Log the `metrics` of the round that has led to `progress`. This comes before its checkpoint."""
        log, number = self._log, progress.rounds
        if progress.forgetting:
            log, number = self._forget_log, progress.forget_rounds
        line = {"round": number, "seconds": progress.seconds, "compute": progress.compute, **metrics}
        with writing(log):
            self.folder.mkdir(parents=True, exist_ok=True)
            with log.open("a") as file:
                file.write(json.dumps(line) + "\n")

    def save(self, weights: Weights, progress: Progress, state: bytes = b"") -> None:
        """Write a checkpoint, from which an interrupted job can resume.

        Args:
            weights: The model so far.
            progress: How far it has come.
            state: What the Strategy and the sites' clients keep between rounds.
        """
        # All three are in one file, so that they cannot disagree.
        arrays = weights | {STATE: np.frombuffer(state, np.uint8)} if state else weights
        write_with_checksum(self._unfinished, arrays, {"progress": progress.model_dump_json()})

    def drop_checkpoint(self) -> None:
        """Delete the checkpoint, so that an interrupted job starts this model afresh."""
        self._unfinished.unlink(missing_ok=True)

    def finish(self, weights: Weights, result: Result, current: Path | None = None) -> None:
        """Write the finished model, and delete the checkpoint.

        Args:
            weights: The model.
            result: Its scores and costs.
            current: The file of the run's current model, if this model is to become that.
        """
        write_weights(self._model, weights)
        if current:
            write_weights(current, weights)
        event = "model promoted" if current else "model finished"
        write_on_record(self._result, as_json(result), event, [self._model, self._head], bool(current))
        self.drop_checkpoint()

    def save_result(self, result: Result, event: str = "model scored") -> None:
        """Write `result` in place of any earlier one, with this `event` in the chain."""
        write_on_record(self._result, as_json(result), event)
