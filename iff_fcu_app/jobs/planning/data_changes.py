"""Finds the sites whose data has changed since the run recorded it."""

from collections.abc import Mapping

from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import SiteRecord
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.planning.plan import Plan


def changed_sites(run: RunFolder, job_plan: Plan, sites: Mapping[str, SiteRecord]) -> tuple[str, ...]:
    """Return the names of the sites whose data is not what the run was trained on.

    Args:
        run: The run folder.
        job_plan: The job's plan.
        sites: Each site's data as it is now.

    Raises:
        InputError: Some data has changed, and the job is not a request that accepts changed data.
    """
    settings = job_plan.settings
    known = sites
    if run.begun:
        known = run.timeline(settings.leaving if job_plan.unlearn else ()).trained_on()
    expected = _expected_digests(run, job_plan, known)
    changed = tuple(name for name, site in sites.items() if site.digest != expected.get(name, site.digest))
    # Generated sites are assigned afresh from changed data, so a leaving site's images would move to others.
    acceptable = settings.sites.split == "column" and run.origin.finished and job_plan.unlearn
    if changed and not (acceptable and settings.unlearn.accept_changed_data):
        remedy = "Restore them, or point data.path to the original data."
        if acceptable:
            remedy += " To go on with the data as it is now, add --set unlearn.accept-changed-data=true."
        details = [f"{name}: {_describe_difference(known[name], sites[name])}" for name in changed]
        listing = abridged(details, separator="\n  ")
        raise InputError(
            f"The images or labels of {abridged(changed)} are not those that {run.path} was trained on. "
            f"{remedy}\n  {listing}"
        )
    return changed


def _expected_digests(run: RunFolder, job_plan: Plan, known: Mapping[str, SiteRecord]) -> dict[str, str]:
    """Return the digest that each site's data must have. A site that is left out is not checked."""
    trained_on = {name: site.digest for name, site in known.items()}
    latest = run.latest()
    if not latest or job_plan.unlearn:
        return trained_on
    # Retrains must see the data that the latest request's recovery saw.
    if job_plan.trials:
        return trained_on | latest.record.remaining
    return latest.record.remaining


def _describe_difference(before: SiteRecord, after: SiteRecord) -> str:
    if before.size != after.size:
        return f"it had {before.size:,} images, and now has {after.size:,}"
    if before.counts == after.counts:
        return "as many images, but other files or labels"
    return "as many images, but other labels or splits"
