"""The run folder. docs/reference.md describes the format."""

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
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.files import (
    file_digest,
    read_record,
    read_weights,
    reading,
    write_bytes,
    write_record,
    write_weights,
)
from iff_fcu_app.core.store.history import History
from iff_fcu_app.core.store.manifest import FORMAT, Manifest
from iff_fcu_app.core.store.request import RECORD, Request, RequestRecord
from iff_fcu_app.core.store.retrains import Retrains
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.core.weights import Weights

# Inside the stage that they derive from, so that they are purged with it.
HISTORY, TRIALS, ORIGINS = "history", "trials", "origins"
SETTINGS_HEADER = (
    "# A copy of the settings in manifest.json, to start other runs from. This run does not read it.\n"
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.origin = CheckpointFolder(path / "origin")
        self.history = History(self.origin.folder / HISTORY)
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
        return self._manifest.exists()

    def is_empty(self) -> bool:
        """Hidden files do not count, nor the logs of a job that ended before its first round."""
        return self.path.is_dir() and all(e == self.logs or e.name[0] == "." for e in self.path.iterdir())

    def manifest(self) -> Manifest:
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
        # The manifest goes first: it marks the folder as a run's, whose files may be written again.
        write_record(self._manifest, manifest)
        settings = SETTINGS_HEADER + tomli_w.dumps(manifest.settings.table())
        write_bytes(self.path / "settings.toml", settings.encode())
        write_record(self.path / "model.json", spec)
        write_weights(self._initial, initial)

    def redact_skipped_files(self, sites: Collection[str]) -> None:
        manifest = self.manifest()
        blank = {site: record.redacted() for site, record in manifest.sites.items() if site in sites}
        manifest = manifest.model_copy(update={"sites": manifest.sites | blank})
        write_record(self._manifest, manifest, exclude_unset=True)  # the keys that it lacks tell its age

    def spec(self) -> ModelSpec:
        return read_record(self.path / "model.json", ModelSpec)

    def initial_weights(self) -> Weights:
        return read_weights(self._initial)

    def current_model(self) -> Weights:
        return read_weights(self._model)

    def promote_model(self, weights: Weights) -> None:
        write_weights(self._model, weights)

    def mismatch(self) -> str | None:
        """Says so if the current model is not the one that the latest record is about."""
        if not (latest := self.latest()):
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
        """A job that died between publishing a model and recording that has left the two at odds."""
        self.promote_model(self.timeline().latest_model().model())

    def requests(self) -> list[Request]:
        """Every attempt, in the order of arrival. Only the last can be open."""
        count = len(list(self.path.glob(f"requests/[0-9][0-9][0-9][0-9]/{RECORD}")))
        # By number, so that a request that is lost from the middle is reported.
        folders = map(self._request_folder, range(1, count + 1))
        return [
            Request(read_record(folder / RECORD, RequestRecord), CheckpointFolder(folder))
            for folder in folders
        ]

    def served(self) -> list[Request]:
        """The attempt that stands for each removal, in their order."""
        return list({r.leaving: r for r in self.requests() if r.record.served}.values())

    def latest(self) -> Request | None:
        """The request that the current model comes from."""
        return next(reversed(self.served()), None)

    def timeline(self, before: Sequence[str] = ()) -> Timeline:
        """Up to the request in which `before` leave, or else up to now."""
        return Timeline(self.manifest(), self.origin, self.served()).before(before)

    def why_final(self, request: Request) -> str | None:
        """Why a served request cannot be tried again."""
        if request.record.purged:
            return "The run has been purged since"
        if request.leaving != (latest := self.served()[-1]).leaving:
            return f"Another {'part' if latest.record.part else 'site'} has been removed since"
        return (
            None
            if request.checkpoint.latest_model() is request.checkpoint
            else "The model has been trained further since"
        )

    def open_request(self, record: RequestRecord) -> Request:
        """The last attempt if it is unserved and has these settings and this data, or else a new one."""
        requests = self.requests()
        if requests and not (last := requests[-1]).record.served:
            mine, its = (
                (registry.deciding_settings(r.settings), r.method, r.code, r.remaining, r.changed)
                for r in (record, last.record)
            )
            if mine == its:
                return last.update_record(reference=record.reference, settings=record.settings)
            if last.open:
                self.discard(requests.pop())
        folder = self._request_folder(len(requests) + 1)
        shutil.rmtree(folder, ignore_errors=True)
        return Request(record, CheckpointFolder(folder)).update_record()

    def discard(self, request: Request) -> None:
        if request.checkpoint.finished:
            self.restore_current()
        (request.checkpoint.folder / RECORD).unlink()
        shutil.rmtree(request.checkpoint.folder)

    def retrains(self, sites: Mapping[str, str], further: Sequence[int] | None = None) -> Retrains:
        """By default, with all the further training that the run has had."""
        return Retrains(
            self.retrains_folder, sites, self.timeline().further() if further is None else further
        )

    def _request_folder(self, number: int) -> Path:
        return self.path / "requests" / f"{number:04}"

    def busy(self) -> bool:
        if not self._lock.exists():
            return False
        with self._lock.open() as file:
            return not _try_lock(file, fcntl.LOCK_SH)

    def busy_error(self) -> InputError:
        return InputError(f"Another job is working in {self.path}. Wait for it, or stop it.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out. The system drops the lock when its holder dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock.open("a") as file:
            deadline = time.monotonic() + 1  # busy() takes the lock for an instant
            while not _try_lock(file, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise self.busy_error()
                time.sleep(0.05)
            yield


def _try_lock(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
