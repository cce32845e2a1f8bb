"""Finds and deletes stale files: the models and cached images that still hold a removed site or part."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.checkpoint_folder import HEAD_RECORD, HISTORY, CheckpointFolder
from iff_fcu_app.core.store.files import size_of
from iff_fcu_app.core.store.request import now
from iff_fcu_app.core.store.retrains import all_retrains
from iff_fcu_app.core.store.run_folder import ORIGINS, TRIALS, RunFolder
from iff_fcu_app.data import cache_index
from iff_fcu_app.report.summary import StaleFile

# A version of a site's data is the name of the site, or of a part, with the digest of its data.
Versions = set[tuple[str, str]]


def find_stale_files(run: RunFolder) -> list[StaleFile]:
    """Return the files and folders that still hold something that has been removed from `run`.

    They are earlier models, sums that have outlasted their request, cached images and any imported
    checkpoint.
    """
    if not run.served():
        return []
    imported = run.manifest().settings.model.checkpoint
    removed, kept = _data_versions(run)
    caches = _stale_caches(run, removed, kept)
    paths_by_kind: dict[str, Iterable[Path]] = {
        "model": _stale_models(run, removed),
        "sums": run.removed_ridge_sums(),
        "cache": caches,
        "checkpoint": [Path(imported)] if imported else [],
    }
    stale_files = []
    for kind, paths in paths_by_kind.items():
        for path in paths:
            if path.exists():
                stale_files.append(
                    StaleFile.model_validate({"path": path, "kind": kind, "bytes": size_of(path)})
                )
    return stale_files


def purge(run: RunFolder) -> None:
    """Delete the stale files of `run`, except an imported checkpoint, which is the user's own file.

    The caller must hold the run's lock, and the run must have a served request.

    Raises:
        InputError: The current model is not the one on record.
    """
    served = run.served()
    last_attempt = run.requests()[-1]
    if last_attempt.open and last_attempt.leaving == served[-1].leaving:  # a redo that was given up
        run.discard(last_attempt)
    if mismatch := run.mismatch():
        raise InputError(mismatch)
    stale_files = find_stale_files(run)
    # The records are marked first: a purge that is cut short must not leave a request that can be redone.
    for request in served:
        if not request.record.purged:
            request.update_record(purged=now())
    site_registry = run.timeline().site_registry()
    run.redact_skipped_files([*site_registry.gone, *(part.site for part in site_registry.parts)])
    for stale_file in stale_files:
        _delete(stale_file)


def _delete(stale_file: StaleFile) -> None:
    if stale_file.kind == "cache":
        cache_index.delete(stale_file.path)
    elif stale_file.kind != "checkpoint":
        if stale_file.path.is_dir():
            shutil.rmtree(stale_file.path)
        else:
            stale_file.path.unlink()


def _data_versions(run: RunFolder) -> tuple[Versions, Versions]:
    """Return the versions of the sites' data that hold something removed, and the versions that do not."""
    known = {(site, record.digest) for site, record in run.manifest().sites.items()}
    removed: Versions = set()
    gone = run.timeline().removed()
    for request in run.requests():
        for forget_set in (each for each in request.record.parts if each.part.name in gone):
            known.add((forget_set.part.name, forget_set.removed.digest))
            # Every version of the site so far holds the part, except the one without it, which an earlier
            # attempt at this request may have recorded.
            site_versions = {(site, digest) for site, digest in known if site == forget_set.part.site}
            removed |= site_versions - {(forget_set.part.site, forget_set.rest.digest)}
        known.update(request.record.remaining.items())
    removed |= {(site, digest) for site, digest in known if site in gone}
    return removed, known - removed


def _stale_caches(run: RunFolder, removed: Versions, kept: Versions) -> list[Path]:
    """Return the cache's entries for the `removed` data, and its files with hashes of patients' IDs."""
    caches = cache_index.entries_of_sites({digest for _, digest in removed}, {digest for _, digest in kept})
    # The remaining sites' jobs write the patients' file anew, so it does not count after a whole purge.
    if caches or not run.served()[-1].record.purged:
        roots = {run.manifest().settings.data.path}
        roots.update(request.record.settings.data.path for request in run.requests())
        caches += [cache_index.patients_file(Path(root)) for root in sorted(roots)]
    return caches


def _stale_models(run: RunFolder, removed: Versions) -> Iterator[Path]:
    """Yield the weights of Origin, of the earlier requests, and of the retrains that saw `removed` data."""
    served = run.served()
    removals = [request.leaving for request in served]
    folders = [run.origin.folder]
    folders += [request.checkpoint.folder for request in run.requests() if request.leaving in removals]
    folders.remove(served[-1].checkpoint.folder)  # the current model comes from this one
    for retrains in all_retrains(run.retrains_folder):
        if removed & retrains.sites.items():
            folders.append(retrains.folder)
    for folder in folders:
        yield from _weights_in(folder)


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
