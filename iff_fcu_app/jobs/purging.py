"""Finds and deletes stale files: the models, logs and cached images that still hold something removed."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.chain import DELETED, HEAD_RECORD, ORIGINS, TRIALS
from iff_fcu_app.core.store.checkpoint_folder import HISTORY, CheckpointFolder
from iff_fcu_app.core.store.files import now, size_of
from iff_fcu_app.core.store.purge_record import PurgeRecord
from iff_fcu_app.core.store.retrains import all_retrains
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.upgrade import check_format_1, upgrade
from iff_fcu_app.data import cache_index
from iff_fcu_app.data.cache import CONTACT_SHEET, cache_folder
from iff_fcu_app.data.site_purge import purge_site, stale_entries
from iff_fcu_app.jobs.planning.purge_order import data_versions, purge_order
from iff_fcu_app.jobs.redaction import redact
from iff_fcu_app.report.summary import StaleFile

CLUSTER = "the Ray cluster"


def find_stale_files(run: RunFolder) -> list[StaleFile]:
    """Return the files and folders on this machine that still hold something that has left `run`.

    They are earlier models, sums that have outlasted their request, logs, cached images and any imported
    checkpoint.
    """
    if not run.served():
        return []
    imported = run.manifest().settings.model.checkpoint
    # Later jobs write these anew, without what has been removed, so they do not count after a purge.
    is_purged = bool(run.served()[-1].record.purged)
    caches = [stale.folder for stale in stale_entries(purge_order(run))]
    if caches or not is_purged:
        roots = {
            run.manifest().settings.data.path,
            *(each.record.settings.data.path for each in run.requests()),
        }
        caches += [cache_index.patients_file(Path(root)) for root in sorted(roots)]
        caches.append(cache_folder() / CONTACT_SHEET)
    paths_by_kind: dict[str, Iterable[Path]] = {
        "model": _stale_models(run),
        "sums": run.removed_ridge_sums(),
        "log": [] if is_purged else [run.logs, *_evaluations(run)],
        "cache": caches,
        "checkpoint": [Path(imported)] if imported else [],
    }
    return [
        StaleFile.model_validate({"path": path, "kind": kind, "bytes": size_of(path)})
        for kind, paths in paths_by_kind.items()
        for path in paths
        if path.exists()
    ]


def purge(run: RunFolder) -> None:
    """Delete the stale files of `run`, and erase from its records what could tell of a removed patient.

    An imported checkpoint stays, being the user's own file. Real sites are asked afterwards, by a job. The
    caller must hold the run's lock, and the run must have a served request.

    Raises:
        InputError: The folder or its current model is not as it is on record.
    """
    run.check_record()
    if not run.manifest().run_id:
        check_format_1(run)
    served, last_attempt = run.served(), run.requests()[-1]
    is_given_up = last_attempt.open and last_attempt.leaving == served[-1].leaving  # a redo
    if mismatch := run.mismatch(resuming=is_given_up):
        raise InputError(mismatch)
    if is_given_up and run.mismatch():
        run.restore_current()
    # Deleting comes before any writing, so that a full disk can be purged.
    cut_short = [*run.path.rglob(".*.partial"), run.chain.folder / DELETED]
    for path in (*_stale_models(run), *run.removed_ridge_sums(), run.logs, *_evaluations(run), *cut_short):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    receipt = purge_site(purge_order(run), site="")

    upgrade(run)
    if is_given_up:
        run.discard(last_attempt)
    redact(run)
    for request in run.served():
        if not request.record.purged:
            request.update_record("purged at the server", purged=now())
    if not run.is_deployed:
        unreached = {}
        if any(each.compute.ray_address for each in run.all_settings()):
            unreached[CLUSTER] = (
                "Each other machine of the Ray cluster has a cache of its own. Delete it there."
            )
        run.add_purge(
            PurgeRecord(
                time=now(), removed=run.timeline().removed(), receipts=(receipt,), unreached=unreached
            )
        )


def record_unreached(run: RunFolder, reason: str) -> None:
    """Record a purge of `run` that has reached none of its real sites, for this `reason`."""
    timeline = run.timeline()
    unreached = dict.fromkeys(timeline.site_names(), reason)
    run.add_purge(PurgeRecord(time=now(), removed=timeline.removed(), unreached=unreached))


def _stale_models(run: RunFolder) -> Iterator[Path]:
    """Yield the weights of Origin, of earlier requests, and of the retrains that may hold removed data."""
    served = run.served()
    removals = [request.leaving for request in served]
    folders = [run.origin.folder]
    folders += [request.checkpoint.folder for request in run.requests() if request.leaving in removals]
    folders.remove(served[-1].checkpoint.folder)  # the current model comes from this one
    _, kept = data_versions(run)
    for retrains in all_retrains(run.retrains_folder):
        if not kept.issuperset(retrains.sites.items()):  # a rollback takes versions off the timeline
            folders.append(retrains.folder)
    for folder in folders:
        yield from _weights_in(folder)


def _evaluations(run: RunFolder) -> list[Path]:
    """Return the evaluations' files, whose counts would give a removed patient's class away."""
    return [run.evaluation, *run.path.glob("evaluation*.html")]


def _weights_in(folder: Path) -> list[Path]:
    """Return the files of weights in a checkpoint folder, and then the subfolders that are deleted whole."""
    checkpoints = [folder, *(checkpoint.folder for checkpoint in CheckpointFolder(folder).further())]
    subfolders = [checkpoint / name for checkpoint in checkpoints for name in (HISTORY, ORIGINS, TRIALS)]
    files = []
    # Half-written files count too, and a head's record has sums over the validation images.
    for file in sorted([*folder.rglob("*.safetensors*"), *folder.rglob(HEAD_RECORD)]):
        if not any(file.is_relative_to(subfolder) for subfolder in subfolders):
            files.append(file)
    return files + subfolders
