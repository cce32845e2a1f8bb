"""Reads and writes a run folder. docs/reference.md describes the format."""

import fcntl
import json
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import safetensors.numpy
import tomli_w

from iff_fcu_app import __version__
from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.frozen import frozen_digest
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.sites import Assignments, Ticket, tickets_in
from iff_fcu_app.core.store.chain import MODEL, PUBLIC_KEY, Chain, write_on_record
from iff_fcu_app.core.store.checkpoint_folder import HISTORY, CheckpointFolder, Result
from iff_fcu_app.core.store.export_record import ExportRecord
from iff_fcu_app.core.store.files import (
    RESTORE,
    as_json,
    file_digest,
    read_record,
    read_weights,
    reading,
    write_bytes,
    write_weights,
)
from iff_fcu_app.core.store.history import History, UpdateSums
from iff_fcu_app.core.store.manifest import FORMAT, Manifest
from iff_fcu_app.core.store.pictures import Pictures
from iff_fcu_app.core.store.purge_record import PurgeRecord
from iff_fcu_app.core.store.request import RECORD, Request, RequestRecord
from iff_fcu_app.core.store.retrains import Retrains
from iff_fcu_app.core.store.ridge_sums import RidgeSums
from iff_fcu_app.core.store.timeline import SITES, Timeline
from iff_fcu_app.core.tasks.lookup import recorded_task
from iff_fcu_app.core.tasks.task import Task
from iff_fcu_app.core.weights import Weights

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
        chain: The hash chain over the records and the models.
        pictures: The fingerprints of the sites' pictures.
        model_file: The file of the current model.
        sites_folder: The folder in which a simulation's sites keep their assignment.
        filed: The file with the requests that real sites have filed, as the server last heard of them.
        logs: The folder of the jobs' logs.
        report: The HTML report's file.
        evaluation: The file of the latest evaluation at the sites. Its page lies beside it.
        tables: The folder of the comparisons' tables.
        retrains_folder: The folder of the audits' retrained models.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.origin = CheckpointFolder(path / "origin")
        self.history = History(self.origin.folder / HISTORY)
        self.ridge_sums = RidgeSums(path / "sums")
        self.chain = Chain(path)
        self.pictures = Pictures(path / "pictures")
        self.model_file = path / MODEL
        self.sites_folder = path / SITES
        self.filed = path / "filed.json"
        self.logs = path / "logs"
        self.report = path / "report.html"
        self.evaluation = path / "evaluation.json"
        self.tables = path / "tables"
        self.retrains_folder = path / "retrains"
        self._manifest = path / "manifest.json"
        self._initial = path / "initial.safetensors"
        self._assignments = path / "assignments.json"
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
        ours = (self.logs, self.chain.folder, self.path / PUBLIC_KEY)
        return all(entry in ours or entry.name.startswith(".") for entry in self.path.iterdir())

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
        run_id = self.manifest().run_id if self.begun else ""
        manifest = manifest.model_copy(update={"run_id": run_id or secrets.token_hex(16)})
        # The manifest goes first: it marks the folder as a run's, whose files may be written again.
        self.chain.write(self._manifest, as_json(manifest), "run begun")
        settings = SETTINGS_HEADER + tomli_w.dumps(manifest.settings.table())
        write_bytes(self.path / "settings.toml", settings.encode())
        self.chain.write(self.path / "model.json", as_json(spec), "model described")
        self.chain.write(self._initial, safetensors.numpy.save(initial), "initial weights stored")

    def update_manifest(self, event: str, adopt: bool = False, **changes: object) -> None:
        """Write the manifest with `changes` to its fields, and with this `event` in the chain.

        With `adopt`, the link puts all of the folder's records and models on record as they are.
        """
        # No default is filled in, because the keys that a manifest lacks tell how old it is.
        content = as_json(self.manifest().model_copy(update=changes), exclude_unset=True)
        beside = list(self.chain.files_to_cover()) if adopt else []
        self.chain.write(self._manifest, content, event, beside, promotes=adopt and self.origin.finished)

    def check_record(self, models: bool = True) -> None:
        """Check the chain if the run has one, and with `models` the stored models too.

        Raises:
            InputError: A link, a record or a model has been changed, added or lost.
        """
        if self.manifest().run_id or self.chain.begun:
            self.chain.check(models)

    def add_first_assignments(self, assignments: Assignments) -> None:
        """Record the `assignments` of sites that had none."""
        content = as_json(self._first_assignments() | assignments)
        write_on_record(self._assignments, content, "assignments stored")

    def _first_assignments(self) -> Assignments:
        return read_record(self._assignments, Assignments) if self._assignments.exists() else Assignments()

    def all_settings(self) -> list[Settings]:
        """Return the settings of the first training, and those of every request."""
        return [self.manifest().settings, *(request.record.settings for request in self.requests())]

    @property
    def is_deployed(self) -> bool:
        """Whether the run's sites are real machines."""
        return any(settings.deployed for settings in self.all_settings())

    def purges_of(self, request: Request) -> list[PurgeRecord]:
        """Return the purges that have covered all that `request` removed."""
        return [purge for purge in self.purges() if set(request.leaving) <= set(purge.removed)]

    def unconfirmed(self, request: Request) -> list[str]:
        """Return the machines that may hold images of the served `request`, and have given no receipt."""
        record, purges = request.record, self.purges_of(request)
        if not self.is_deployed:
            return list(purges[-1].unreached) if purges else []
        holders = [record.hosts.get(name, name) for name in request.leaving] + list(
            record.assignments.left_out
        )
        # A site that has confirmed the purge of all its images has nothing more to delete.
        confirmed = {
            each.site for purge in self.purges() for each in purge.receipts if each.site in purge.removed
        }
        confirmed.update(each.site for purge in purges for each in purge.receipts)
        return [site for site in dict.fromkeys(holders) if site not in confirmed]

    def tickets(self) -> list[Ticket]:
        """Return the requests that real sites have filed, as the server last heard of them."""
        with reading(self.filed, "Delete it, and the next job asks the sites again."):
            return tickets_in(self.filed.read_text(encoding="utf-8")) if self.filed.exists() else []

    def waiting_tickets(self) -> list[Ticket]:
        """Return those of the `tickets` that no served request has met."""
        served = {
            ticket for request in self.served() for each in request.record.filings for ticket in each.tickets
        }
        return [ticket for ticket in self.tickets() if ticket.id not in served]

    def purges(self) -> list[PurgeRecord]:
        """Return the record of each purge, oldest first."""
        return [read_record(file, PurgeRecord) for file in sorted(self.path.glob("purges/*.json"))]

    def add_purge(self, record: PurgeRecord) -> None:
        """Record a purge with its receipts."""
        file = self.path / "purges" / f"{len(self.purges()) + 1:04}.json"
        self.chain.write(file, as_json(record), f"purged, with {len(record.receipts)} receipts")

    def exports(self) -> list[ExportRecord]:
        """Return the record of each export, oldest first."""
        records = [
            read_record(file, ExportRecord) for file in self.path.glob("exports/[0-9][0-9][0-9][0-9].json")
        ]
        return sorted(records, key=lambda record: record.number)

    def save_export(self, record: ExportRecord) -> None:
        """Record an export, or its recall."""
        event = f"export {record.number} {'recalled' if record.recalled else 'made'}"
        self.chain.write(self.path / "exports" / f"{record.number:04}.json", as_json(record), event)

    def task(self) -> Task:
        """Return the run's task, with its classes, for reading the stored stats."""
        manifest = self.manifest()
        return recorded_task(manifest.settings.data.task, manifest.classes)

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
        return read_weights(self.model_file)

    def promote_model(self, weights: Weights) -> None:
        """Make `weights` the run's current model. The caller must put that on record next."""
        write_weights(self.model_file, weights)

    def finish_training(self, checkpoint: CheckpointFolder, weights: Weights, result: Result) -> None:
        """Finish the training in `checkpoint` with `weights` and their `result`, and promote that model."""
        checkpoint.finish(weights, result, self.model_file)

    def mismatch(self, resuming: bool = False) -> str | None:
        """Return a warning if model.safetensors is not the model that is on record, or else None.

        Args:
            resuming: Whether it may also be a model that an interrupted job has not put on record yet.
        """
        if not (self.origin.finished or self.latest()):
            return None
        timeline = self.timeline()
        checkpoint = timeline.latest_model()
        if self.manifest().run_id:
            digests = [self.chain.check(only=["manifest.json"])[-1].model_after]
        elif (latest := self.latest()) and checkpoint is latest.checkpoint:
            digests = [latest.record.model_after]
        else:
            digests = [checkpoint.digest() if checkpoint.has_model else None]
        if resuming:
            unserved = [request.checkpoint for request in self.requests()[-1:] if not request.record.served]
            unfinished = [each for each in timeline.checkpoints()[-1].further() if not each.finished]
            digests += [each.digest() for each in (*unserved, *unfinished) if each.has_model]
        if self.model_file.exists() and file_digest(self.model_file) in digests:
            return None
        return (
            "The run folder's model.safetensors is not the model on record, so no verdict holds for it. "
            f"Copy {checkpoint.folder.relative_to(self.path)}/model.safetensors over it or, if a command was "
            "interrupted, repeat that."
        )

    def check_current_model(self) -> None:
        """Raise an InputError unless model.safetensors and model.json are those on record.

        This needs no other record, so a folder that has lost one can still make predictions.
        """
        if self.manifest().run_id:
            last = self.chain.check(only=["model.json", "manifest.json"])[-1]
            if last.model_after == file_digest(self.model_file):
                return
        if mismatch := self.mismatch():
            raise InputError(mismatch)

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

    def request(self, number: int) -> Request:
        """Return the attempt with this `number`, or raise an InputError if the run has none."""
        requests = self.requests()
        if not 1 <= number <= len(requests):
            known = f"Its requests have the numbers 1 to {len(requests)}" if requests else "It has none"
            raise InputError(f"{self.path} has no request {number}. {known}, as `iff-fcu status` shows.")
        return requests[number - 1]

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
        return Timeline(self.manifest(), self.origin, self.served(), self._first_assignments()).before(before)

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

    def waiting(self) -> Request | CheckpointFolder | None:
        """Return the request, or else the further training, whose finished model has not been promoted."""
        timeline = self.timeline()
        for request in self.requests()[-1:]:
            served = timeline.request_for(request.leaving)
            if not request.record.served and not (served and self.why_final(served)):
                if request.record.model_after:
                    return request
                if not served:  # nothing else may come before it
                    return None
        further = timeline.checkpoints()[-1].further()
        return next((each for each in further if each.held.finished and not each.finished), None)

    def open_request(self, record: RequestRecord) -> Request:
        """Return the attempt in which to work on the request that `record` describes.

        That is the last attempt, if it is not served and has the same settings and data. Otherwise a new
        attempt is written, which takes the place of an unfinished last one.
        """
        requests = self.requests()
        if requests and not requests[-1].record.served:
            last = requests[-1]
            if _deciding_inputs(record) == _deciding_inputs(last.record):
                kept = ("reference", "received", "retrain_by", "filings", "settings")
                return last.update_record("resumed", **{name: getattr(record, name) for name in kept})
            if last.open:
                self.discard(requests.pop())
        folder = self._request_folder(len(requests) + 1)
        shutil.rmtree(folder, ignore_errors=True)
        return Request(record, CheckpointFolder(folder)).update_record("opened")

    def discard(self, request: Request) -> None:
        """Delete the unserved attempt `request`, and restore the current model if it was replaced."""
        if request.checkpoint.finished:
            self.restore_current()
        self.chain.delete(
            request.checkpoint.folder, f"request {request.number} discarded before it was served"
        )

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
            for checkpoint in (request.checkpoint, *request.checkpoint.further()):
                in_use.update(site.sums for site in checkpoint.contributions().values())
        return self.ridge_sums.files_except(in_use)

    def drop_old_sums(self) -> None:
        """Delete the sums that no request can start from any more.

        Origin's summed updates stay, since they are a part of its history.
        """
        for file in self.removed_ridge_sums():
            file.unlink()
        last = self.timeline().checkpoints()[-1]
        # A rollback can go back to the model before the current one without closing the ledger.
        in_use = [self.origin, *[last, *(each for each in last.further() if each.finished)][-2:]]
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
    data = (record.remaining, record.changed, record.assignments, [each.part for each in record.parts])
    return settings, record.method, record.code, record.model_before, data


def _try_lock(file: IO[str], mode: int) -> bool:
    """Lock `file` without waiting, and return whether that worked."""
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
