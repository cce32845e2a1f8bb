"""Reads and writes a run folder. docs/reference.md describes the format."""

import fcntl
import json
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import tomli_w

from iff_fcu_app import __version__
from iff_fcu_app.core import registry
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.frozen import frozen_digest
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.store.checkpoint_folder import HISTORY, CheckpointFolder
from iff_fcu_app.core.store.files import (
    RESTORE,
    file_digest,
    read_record,
    read_weights,
    reading,
    write_bytes,
    write_record,
    write_weights,
)
from iff_fcu_app.core.store.history import History, UpdateSums
from iff_fcu_app.core.store.manifest import FORMAT, Manifest
from iff_fcu_app.core.store.request import RECORD, Request, RequestRecord
from iff_fcu_app.core.store.retrains import Retrains
from iff_fcu_app.core.store.ridge_sums import RidgeSums
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.core.weights import Weights

# These folders lie inside the checkpoint folder that they derive from, so that they are purged with it.
TRIALS, ORIGINS = "trials", "origins"
SETTINGS_HEADER = (
    "# A copy of the settings in manifest.json, to start other runs from. This run does not read it.\n"
)


class RunFolder:
    """The folder that holds one trained model, and everything that has happened to it since.

    Args:
        path: Where the folder is. It need not exist yet.

    Attributes:
        origin: The checkpoint folder of the first training.
        history: What each site contributed to that training.
        ridge_sums: The sites' sums, in a run with a frozen backbone.
        logs: The folder of the jobs' logs.
        report: The HTML report's file.
        tables: The folder of the comparisons' tables.
        retrains_folder: The folder of the audits' retrained models.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.origin = CheckpointFolder(path / "origin")
        self.history = History(self.origin.folder / HISTORY)
        self.ridge_sums = RidgeSums(path / "sums")
        self.logs = path / "logs"
        self.report = path / "report.html"
        self.tables = path / "tables"
        self.retrains_folder = path / "retrains"
        self._manifest = path / "manifest.json"
        self._initial = path / "initial.safetensors"
        self._model = path / "model.safetensors"
        self._lock = path / ".lock"

    @property
    def begun(self) -> bool:
        """Whether the folder holds a run, which it does once it has a manifest."""
        return self._manifest.exists()

    def is_empty(self) -> bool:
        """Return whether the folder exists and is empty.

        Hidden files do not count, and nor do the logs of a job that ended before its first round.
        """
        if not self.path.is_dir():
            return False
        return all(entry == self.logs or entry.name.startswith(".") for entry in self.path.iterdir())

    def manifest(self) -> Manifest:
        """Return what the run was begun with.

        Raises:
            InputError: This is no run folder, its manifest is damaged, or a newer release wrote it.
        """
        if not self.begun:
            fault = "has no manifest.json" if self.path.is_dir() else "is not a folder"
            raise InputError(f"{self.path} {fault}. Name a run folder, as made by `iff-fcu run` or `train`.")
        with reading(self._manifest):
            written = json.loads(self._manifest.read_bytes())
            if written["format"] > FORMAT:
                raise InputError(
                    f"{self.path} has format {written['format']}, from a newer release. "
                    f"This one ({__version__}) reads up to {FORMAT}. Upgrade iff-fcu."
                )
            return Manifest.model_validate(written)

    def begin(self, manifest: Manifest, spec: ModelSpec, initial: Weights) -> None:
        """Write the files that a new run starts with.

        Args:
            manifest: The run's settings and sites.
            spec: The model's description.
            initial: The weights that have seen no site's data, which serve as the downgraded model.
        """
        # The manifest goes first: it marks the folder as a run's, whose files may be written again.
        write_record(self._manifest, manifest)
        settings = SETTINGS_HEADER + tomli_w.dumps(manifest.settings.table())
        write_bytes(self.path / "settings.toml", settings.encode())
        write_record(self.path / "model.json", spec)
        write_weights(self._initial, initial)

    def redact_skipped_files(self, sites: Collection[str]) -> None:
        """Erase from the manifest the names of the files that `sites` skipped, which can name patients."""
        manifest = self.manifest()
        redacted = {site: record.redacted() for site, record in manifest.sites.items() if site in sites}
        manifest = manifest.model_copy(update={"sites": manifest.sites | redacted})
        # No default is filled in, because the keys that a manifest lacks tell how old it is.
        write_record(self._manifest, manifest, exclude_unset=True)

    def spec(self) -> ModelSpec:
        """Return the model's description, from model.json."""
        return read_record(self.path / "model.json", ModelSpec)

    def initial_weights(self) -> Weights:
        """Return the downgraded model, which saw no site's data. The method `retrain` starts from it."""
        return read_weights(self._initial)

    def changed_backbone(self) -> str | None:
        """Return a complaint if a frozen backbone's weights are not those that the run began with."""
        digest = self.spec().frozen_digest
        if digest is None or frozen_digest(self.initial_weights()) == digest:
            return None
        return (
            f"{self._initial} is not the backbone that the sites' sums were computed with. {RESTORE} "
            "For another backbone, start a new run."
        )

    def check_has_model(self) -> None:
        """Raise an InputError unless the first training has given the run a model."""
        if not (self.origin.finished or self.requests()):
            raise InputError(f"{self.path} has no model yet. Repeat its `iff-fcu train` command first.")

    def current_model(self) -> Weights:
        """Return the weights in the run's model.safetensors."""
        return read_weights(self._model)

    def promote_model(self, weights: Weights) -> None:
        """Make `weights` the run's current model."""
        write_weights(self._model, weights)

    def mismatch(self) -> str | None:
        """Return a warning if the current model is not the one that the latest request left, or else None."""
        latest = self.latest()
        if not latest:
            return None
        checkpoint = latest.checkpoint.latest_model()
        digest = latest.record.model_after if checkpoint is latest.checkpoint else checkpoint.digest()
        if self._model.exists() and file_digest(self._model) == digest:
            return None
        return (
            "The run folder's model.safetensors is not the model on record, so no verdict holds for it. "
            f"Copy {checkpoint.folder.relative_to(self.path)}/model.safetensors over it."
        )

    def restore_current(self) -> None:
        """Make the latest model on record the current one again.

        The two differ if a job died after it promoted a model, and before it recorded that.
        """
        self.promote_model(self.timeline().latest_model().model())

    def requests(self) -> list[Request]:
        """Return every attempt at a request, in the order of arrival. Only the last one can be open."""
        count = len(list(self.path.glob(f"requests/[0-9][0-9][0-9][0-9]/{RECORD}")))
        requests = []
        # The folders are read by number, so that a request that is lost from the middle is reported.
        for number in range(1, count + 1):
            folder = self._request_folder(number)
            requests.append(Request(read_record(folder / RECORD, RequestRecord), CheckpointFolder(folder)))
        return requests

    def served(self) -> list[Request]:
        """Return the last served attempt at each removal, in the order of the removals."""
        by_leaving = {request.leaving: request for request in self.requests() if request.record.served}
        return list(by_leaving.values())

    def latest(self) -> Request | None:
        """Return the request that the current model comes from, or None if none has been served."""
        served = self.served()
        return served[-1] if served else None

    def timeline(self, before: Sequence[str] = ()) -> Timeline:
        """Return the run's timeline up to now, or up to the request that removed the names in `before`."""
        return Timeline(self.manifest(), self.origin, self.served()).before(before)

    def why_final(self, request: Request) -> str | None:
        """Return the reason why the served `request` cannot be redone, or None if it can."""
        if request.record.purged:
            return "The run has been purged since"
        latest = self.served()[-1]
        if request.leaving != latest.leaving:
            kind = "class" if latest.record.classes else "part" if latest.record.part else "site"
            return f"Another {kind} has been removed since"
        if request.checkpoint.latest_model() is not request.checkpoint:
            return "The model has been trained further since"
        return None

    def open_request(self, record: RequestRecord) -> Request:
        """Return the attempt in which to work on the request that `record` describes.

        That is the last attempt, if it is not served and has the same settings and data. Otherwise a new
        attempt is written, which takes the place of an unfinished last one.
        """
        requests = self.requests()
        if requests and not requests[-1].record.served:
            last = requests[-1]
            if _deciding_inputs(record) == _deciding_inputs(last.record):
                return last.update_record(reference=record.reference, settings=record.settings)
            if last.open:
                self.discard(requests.pop())
        folder = self._request_folder(len(requests) + 1)
        shutil.rmtree(folder, ignore_errors=True)
        return Request(record, CheckpointFolder(folder)).update_record()

    def discard(self, request: Request) -> None:
        """Delete the open attempt `request`, and restore the current model if it may have been replaced."""
        if request.checkpoint.finished:
            self.restore_current()
        (request.checkpoint.folder / RECORD).unlink()
        shutil.rmtree(request.checkpoint.folder)

    def sums_of(self, checkpoint: CheckpointFolder) -> UpdateSums | None:
        """Return the sites' summed updates in the model of `checkpoint`, if they describe its weights."""
        sums = checkpoint.sums
        if (
            sums.has_sums
            and checkpoint.has_model
            and sums.add_up_to(checkpoint.model(), self.initial_weights())
        ):
            return sums
        return None

    def removed_ridge_sums(self) -> list[Path]:
        """Return the files of sums that neither the current head nor that of a waiting attempt comes from."""
        latest = self.latest()
        if not (latest and self.ridge_sums.folder.exists()):
            return []
        in_use: set[str] = set()
        for request in self.requests()[latest.number - 1 :]:
            in_use.update(site.sums for site in request.checkpoint.contributions().values())
        return self.ridge_sums.files_except(in_use)

    def drop_old_sums(self) -> None:
        """Delete the sums that no request can start from any more.

        Origin's summed updates stay, since they are a part of its history.
        """
        for file in self.removed_ridge_sums():
            file.unlink()
        in_use = [self.origin, self.timeline().latest_model()]
        if latest := self.latest():  # a redo starts from the model before it
            in_use.append(self.timeline(latest.leaving).latest_model())
        for start in (self.origin, *(request.checkpoint for request in self.requests())):
            for checkpoint in (start, *start.further()):
                if checkpoint.finished and checkpoint.folder not in [used.folder for used in in_use]:
                    shutil.rmtree(checkpoint.sums.folder, ignore_errors=True)

    def retrains(self, sites: Mapping[str, str], further: Sequence[int] | None = None) -> Retrains:
        """Return the retrains of one set of sites.

        Args:
            sites: The sites that train them, with the digests of their data.
            further: The rounds of each further training. The default is all that the run has had.
        """
        if further is None:
            further = self.timeline().further()
        return Retrains(self.retrains_folder, sites, further)

    def _request_folder(self, number: int) -> Path:
        return self.path / "requests" / f"{number:04}"

    def busy(self) -> bool:
        """Return whether a job is working in the folder."""
        if not self._lock.exists():
            return False
        with self._lock.open() as file:
            return not _try_lock(file, fcntl.LOCK_SH)

    def busy_error(self) -> InputError:
        """Return the error that refuses a second job in the folder."""
        return InputError(f"Another job is working in {self.path}. Wait for it, or stop it.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out during the block. The system drops the lock when its holder dies.

        Raises:
            InputError: Another job holds the lock.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock.open("a") as file:
            deadline = time.monotonic() + 1  # busy() takes the lock for an instant
            while not _try_lock(file, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise self.busy_error()
                time.sleep(0.05)
            yield


def _deciding_inputs(record: RequestRecord) -> tuple[object, ...]:
    """Return what two attempts must have in common for one to resume the other."""
    settings = registry.deciding_settings(record.settings)
    return settings, record.method, record.code, record.remaining, record.changed, record.model_before


def _try_lock(file: IO[str], mode: int) -> bool:
    """Lock `file` without waiting, and return whether that worked."""
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
