"""What on disk still holds a removed site's influence, and its deletion."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from iff_fcu_app.core.files import size_of
from iff_fcu_app.core.request import now
from iff_fcu_app.core.retrains import all_retrains
from iff_fcu_app.core.store import HISTORY, ORIGINS, TRIALS, RunFolder
from iff_fcu_app.data import holdings
from iff_fcu_app.errors import InputError
from iff_fcu_app.report.summary import Leftover


def find_leftovers(run: RunFolder) -> list[Leftover]:
    if not (removed := {request.site for request in run.served()}):
        return []
    manifest = run.manifest()
    digests = {(site, record.digest) for site, record in manifest.sites.items()}
    digests |= {pair for request in run.requests() for pair in request.record.remaining.items()}
    caches = holdings.holding(
        {digest for site, digest in digests if site in removed},
        {digest for site, digest in digests if site not in removed},
    )
    if caches or not run.served()[-1].record.purged:  # the remaining sites' jobs write this file anew
        roots = {manifest.settings.data.path, *(r.record.settings.data.path for r in run.requests())}
        caches += [holdings.patients_file(Path(root)) for root in sorted(roots)]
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
    if last.open and last.site == served[-1].site:
        run.discard(last)
    if mismatch := run.mismatch():
        raise InputError(mismatch)
    leftovers = find_leftovers(run)
    for request in served:
        if not request.record.purged:
            request.amended(purged=now())
    run.unname_skipped([request.site for request in served])
    for leftover in leftovers:
        if leftover.kind == "model":
            (shutil.rmtree if leftover.path.is_dir() else Path.unlink)(leftover.path)
        elif leftover.kind == "cache":
            holdings.delete(leftover.path)


def _models(run: RunFolder, removed: set[str]) -> Iterator[Path]:
    current = run.served()[-1].stage.folder
    folders = [run.origin.folder]
    folders += [r.stage.folder for r in run.requests() if r.site in removed and r.stage.folder != current]
    folders += [each.folder for each in all_retrains(run.retrains_folder) if removed & each.sites.keys()]
    for folder in folders:
        whole = [folder / name for name in (HISTORY, ORIGINS, TRIALS)]
        files = sorted(folder.rglob("*.safetensors*"))  # half-written ones too
        yield from [*(file for file in files if not any(map(file.is_relative_to, whole))), *whole]
