"""Holds the sites' data against what the run knows of it."""

from collections.abc import Mapping

from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import SiteRecord
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.planning.plan import Plan


def changed_sites(run: RunFolder, todo: Plan, sites: Mapping[str, SiteRecord]) -> tuple[str, ...]:
    """The sites whose data is not what the run was trained on. Refuses them, unless they are accepted."""
    settings = todo.settings
    known = run.timeline(settings.leaving if todo.unlearn else ()).trained_on() if run.begun else sites
    digests = {name: site.digest for name, site in known.items()}
    if (latest := run.latest()) and not todo.unlearn:  # retrains must see what the recovery saw
        digests = (digests if todo.trials else {}) | latest.record.remaining
    changed = tuple(name for name, site in sites.items() if site.digest != digests.get(name, site.digest))
    # Generated sites are dealt afresh from changed data, so the leaving site's images would move to others.
    acceptable = settings.sites.split == "column" and run.origin.finished and todo.unlearn
    if changed and not (acceptable and settings.unlearn.accept_changed_data):
        details = [f"{name}: {_difference(known[name], sites[name])}" for name in changed]
        accept = " To go on with the data as it is now, add --set unlearn.accept-changed-data=true."
        raise InputError(
            f"The images or labels of {abridged(changed)} are not those that {run.path} was trained on. "
            f"Restore them, or point data.path to the original data.{accept if acceptable else ''}\n  "
            + abridged(details, separator="\n  ")
        )
    return changed


def _difference(before: SiteRecord, now: SiteRecord) -> str:
    if before.size != now.size:
        return f"it had {before.size:,} images, and now has {now.size:,}"
    return "as many images, but other " + (
        "files or labels" if before.counts == now.counts else "labels or splits"
    )
