"""What on disk still holds a removed site's influence, and its deletion."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.files import size_of
from iff_fcu_app.core.store.request import now
from iff_fcu_app.core.store.retrains import all_retrains
from iff_fcu_app.core.store.run_folder import HISTORY, ORIGINS, TRIALS, RunFolder
from iff_fcu_app.core.store.stage import Stage
from iff_fcu_app.data import cache_index
from iff_fcu_app.report.summary import Leftover

Versions = set[tuple[str, str]]  # names, with the digests of their data


def find_leftovers(run: RunFolder) -> list[Leftover]:
    if not run.served():
        return []
    manifest, (removed, kept) = run.manifest(), _versions(run)
    caches = cache_index.holding({digest for _, digest in removed}, {digest for _, digest in kept})
    if caches or not run.served()[-1].record.purged:  # the remaining sites' jobs write this file anew
        roots = {manifest.settings.data.path, *(r.record.settings.data.path for r in run.requests())}
        caches += [cache_index.patients_file(Path(root)) for root in sorted(roots)]
    checkpoint = [Path(manifest.settings.model.checkpoint)] if manifest.settings.model.checkpoint else []
    return [
        Leftover.model_validate({"path": path, "kind": kind, "bytes": size_of(path)})
        for kind, paths in (("model", _models(run, removed)), ("cache", caches), ("checkpoint", checkpoint))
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
    leftovers = find_leftovers(run)
    for request in served:
        if not request.record.purged:
            request.amended(purged=now())
    roster = run.timeline().roster()
    run.unname_skipped([*roster.gone, *(part.site for part in roster.parts)])
    for leftover in leftovers:
        if leftover.kind == "model":
            (shutil.rmtree if leftover.path.is_dir() else Path.unlink)(leftover.path)
        elif leftover.kind == "cache":
            cache_index.delete(leftover.path)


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
    folders += [r.stage.folder for r in run.requests() if r.leaving in served]
    folders.remove(current.stage.folder)
    folders += [each.folder for each in all_retrains(run.retrains_folder) if removed & each.sites.items()]
    for folder in folders:
        stages = [folder, *(stage.folder for stage in Stage(folder).further())]
        whole = [stage / name for stage in stages for name in (HISTORY, ORIGINS, TRIALS)]
        files = sorted(folder.rglob("*.safetensors*"))  # half-written ones too
        yield from [*(file for file in files if not any(map(file.is_relative_to, whole))), *whole]
