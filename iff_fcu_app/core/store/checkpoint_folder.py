"""The folder of one model in the making: Origin, a request's model, or a reference retrain."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel
from safetensors import safe_open

from iff_fcu_app.core.metrics import Confusion
from iff_fcu_app.core.store.files import (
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
from iff_fcu_app.core.weights import Weights

START_AGAIN = (
    "Restore it from a copy of the run folder, or delete it, and the same command starts that stage again."
)


class Progress(BaseModel, frozen=True):
    rounds: int = 0
    seconds: float = 0
    bytes_sent: int | None = None  # both ways; older stages did not count them
    details: dict[str, float] = {}  # what the method measured before its rounds
    absent: dict[str, list[int]] = {}  # the rounds in which a quorum went on without each site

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
    evaluation: dict[str, dict[str, Confusion]]  # site, then split


class CheckpointFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unfinished = folder / "checkpoint.safetensors"
        self._log = folder / "rounds.jsonl"
        self._model = folder / "model.safetensors"
        self._result = folder / "result.json"

    @property
    def finished(self) -> bool:
        return self._result.exists()

    def result(self) -> Result:
        return read_record(self._result, Result)

    def model(self) -> Weights:
        return read_weights(self._model)

    def array_names(self) -> list[str]:
        with reading(self._model), safe_open(self._model, "numpy") as file:
            return list(file.keys())

    def digest(self) -> str:
        with reading(self._model):
            return file_digest(self._model)

    @property
    def has_model(self) -> bool:
        return self._model.exists()

    def further_training(self, to_round: int) -> "CheckpointFolder":
        """Further training. It lies inside the stage that it began with, and so is purged with it."""
        return CheckpointFolder(self.folder / "more" / str(to_round))

    def further(self) -> list["CheckpointFolder"]:
        """Each further training that has begun, in order."""
        ends = sorted(int(each.name) for each in self.folder.glob("more/*") if each.name.isdecimal())
        return [self.further_training(end) for end in ends]

    def latest_model(self) -> "CheckpointFolder":
        """This model after all its further training."""
        return next((checkpoint for checkpoint in reversed(self.further()) if checkpoint.finished), self)

    def continue_from(self, finished: "CheckpointFolder") -> None:
        """Start where a shorter training has ended."""
        write_bytes(self._log, finished._log.read_bytes())
        self.save(finished.model(), Progress.model_validate(finished.result().model_dump()))

    def log(self) -> list[dict[str, float]]:
        """One record per round. A line that an interruption has cut is left out."""
        with reading(self._log):
            lines = self._log.read_text().split("\n")[:-1] if self._log.exists() else []
            return [json.loads(line) for line in lines]

    def progress(self) -> Progress | None:
        """How far the stage has come, if it has begun."""
        if not self.finished:
            # A running job may finish the stage, and remove the checkpoint, at this very moment.
            with (
                reading(self._unfinished, START_AGAIN),
                suppress(FileNotFoundError),
                safe_open(self._unfinished, "numpy") as file,
            ):
                return Progress.model_validate_json(file.metadata()["progress"])
        return self.result() if self.finished else None

    def resume(self) -> tuple[Weights, Progress] | None:
        """The last checkpoint. Rounds that were logged after it are dropped."""
        progress = self.progress()
        saved = (read_with_checksum(self._unfinished, START_AGAIN), progress) if progress else None
        if self._log.exists():
            lines = self._log.read_bytes().splitlines(keepends=True)
            write_bytes(self._log, b"".join(lines[: progress.rounds if progress else 0]))
        return saved

    def save(self, weights: Weights, progress: Progress, metrics: Mapping[str, object] | None = None) -> None:
        if metrics is not None:
            with writing(self._log), self._log.open("a") as file:
                file.write(
                    json.dumps({"round": progress.rounds, "seconds": progress.seconds, **metrics}) + "\n"
                )
        # In one file with the weights, so that the two cannot disagree.
        write_with_checksum(self._unfinished, weights, {"progress": progress.model_dump_json()})

    def finish(self, weights: Weights, result: Result) -> None:
        write_weights(self._model, weights)
        self.save_result(result)
        self._unfinished.unlink(missing_ok=True)

    def save_result(self, result: Result) -> None:
        write_record(self._result, result)
