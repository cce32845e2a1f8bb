"""What on disk still holds a removed site's influence, and its deletion."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.files import size_of
from iff_fcu_app.core.store.request import now
from iff_fcu_app.core.store.retrains import all_retrains
from iff_fcu_app.core.store.run_folder import HISTORY, ORIGINS, TRIALS, RunFolder
from iff_fcu_app.data import cache_index
from iff_fcu_app.report.summary import StaleFile

Versions = set[tuple[str, str]]  # names, with the digests of their data


def find_stale_files(run: RunFolder) -> list[StaleFile]:
    if not run.served():
        return []
    manifest, (removed, kept) = run.manifest(), _versions(run)
    caches = cache_index.entries_of_sites({digest for _, digest in removed}, {digest for _, digest in kept})
    if caches or not run.served()[-1].record.purged:  # the remaining sites' jobs write this file anew
        roots = {manifest.settings.data.path, *(r.record.settings.data.path for r in run.requests())}
        caches += [cache_index.patients_file(Path(root)) for root in sorted(roots)]
    imported = [Path(manifest.settings.model.checkpoint)] if manifest.settings.model.checkpoint else []
    return [
        StaleFile.model_validate({"path": path, "kind": kind, "bytes": size_of(path)})
        for kind, paths in (("model", _models(run, removed)), ("cache", caches), ("checkpoint", imported))
        for path in paths
        if path.exists()
    ]


def purge(run: RunFolder) -> None:
    """The records are marked first: a purge that is cut short must not leave a request that can be redone."""
    served, last = run.served(), run.requests()[-1]
    if last.open and last.leaving == served[-1].leaving:
        run.discard(last)
    if mismatch := run.mismatch():
        raise InputError(mismatch)
    stale_files = find_stale_files(run)
    for request in served:
        if not request.record.purged:
            request.update_record(purged=now())
    site_registry = run.timeline().site_registry()
    run.redact_skipped_files([*site_registry.gone, *(part.site for part in site_registry.parts)])
    for stale_file in stale_files:
        if stale_file.kind == "model":
            (shutil.rmtree if stale_file.path.is_dir() else Path.unlink)(stale_file.path)
        elif stale_file.kind == "cache":
            cache_index.delete(stale_file.path)


def _versions(run: RunFolder) -> tuple[Versions, Versions]:
    """The sites' data that holds something removed, and that which does not."""
    known, removed = {(site, r.digest) for site, r in run.manifest().sites.items()}, Versions()
    gone = run.timeline().removed()
    for request in run.requests():
        if (divided := request.record.part) and divided.part.name in gone:
            known.add((divided.part.name, divided.removed.digest))
            # The site as it was before, unless that is how an earlier attempt at this request left it.
            removed |= {(site, d) for site, d in known if site == divided.part.site} - {
                (divided.part.site, divided.rest.digest)
            }
        known |= request.record.remaining.items()
    removed |= {(site, digest) for site, digest in known if site in gone}
    return removed, known - removed


def _models(run: RunFolder, removed: Versions) -> Iterator[Path]:
    *earlier, current = run.served()
    served, folders = [request.leaving for request in (*earlier, current)], [run.origin.folder]
    folders += [r.checkpoint.folder for r in run.requests() if r.leaving in served]
    folders.remove(current.checkpoint.folder)
    folders += [each.folder for each in all_retrains(run.retrains_folder) if removed & each.sites.items()]
    for folder in folders:
        checkpoints = [folder, *(checkpoint.folder for checkpoint in CheckpointFolder(folder).further())]
        whole = [checkpoint / name for checkpoint in checkpoints for name in (HISTORY, ORIGINS, TRIALS)]
        files = sorted(folder.rglob("*.safetensors*"))  # half-written ones too
        yield from [*(file for file in files if not any(map(file.is_relative_to, whole))), *whole]
