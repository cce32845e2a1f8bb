"""Finds the sites whose data has changed since the run recorded it."""

from collections.abc import Iterable, Mapping

from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import DataChanges, SiteRecord
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.planning.plan import Plan

ACCEPT = "To go on with the data as it is now, add --set unlearn.accept-changed-data=true."


def changed_sites(
    run: RunFolder, job_plan: Plan, sites: Mapping[str, SiteRecord], changes: Mapping[str, DataChanges]
) -> tuple[str, ...]:
    """Return the names of the sites whose changed data the job is to accept.

    A site at which the request names a part is let through, since that part may be all that has changed.
    `check_parts_explain` settles that.

    Args:
        run: The run folder.
        job_plan: The job's plan.
        sites: Each site's data as it is now.
        changes: How that differs from the sites' assignments.

    Raises:
        InputError: Some data has changed, and the job does not or cannot accept that.
    """
    if not run.begun:
        return ()
    settings = job_plan.settings
    known = run.timeline(settings.leaving if job_plan.unlearn else ()).trained_on()
    expected = _expected_digests(run, job_plan, known)
    changed = [
        name
        for name, site in sites.items()
        if name in expected and (site.digest != expected[name] or changes.get(name))
    ]
    unassigned = [name for name in changed if not changes[name].assigned]
    # Without an assignment, generated sites are drawn afresh, so a leaving site's images would move to
    # others.
    request_can_accept = job_plan.unlearn and run.origin.finished
    request_can_accept &= settings.sites.split == "column" or not unassigned
    if request_can_accept and settings.unlearn.accept_changed_data:
        return tuple(changed)
    if job_plan.more and settings.train_more.accept_new_data and not unassigned:
        return tuple(changed)

    hosts = {query.site for query in job_plan.selection.to_ask}.difference(unassigned)
    if refused := [name for name in changed if name not in hosts]:
        remedy = "Restore them, or point data.path to the original data."
        if unassigned and not run.timeline().assignments().versions:
            remedy += " The run dates from before the sites kept their images' splits. After one "
            remedy += "`iff-fcu upgrade RUN` on the original data, images can be added and deleted."
        elif not job_plan.unlearn:
            remedy += " To train on the data as it is now, use `iff-fcu train-more --accept-new-data`."
        if request_can_accept:
            remedy += f" {ACCEPT}"
        details = [f"{name}: {_describe(known[name], sites[name], changes[name])}" for name in refused]
        raise InputError(
            f"The images or labels of {abridged(refused)} are not those that {run.path} was trained on. "
            f"{remedy}\n  " + abridged(details, separator="\n  ")
        )
    return ()


def check_parts_explain(hosts: Iterable[str], changes: Mapping[str, DataChanges]) -> None:
    """Refuse a request if, without its parts, the data of their `hosts` still has `changes`."""
    if details := [f"{site}: {describe_changes(changes[site])}" for site in hosts if changes[site]]:
        raise InputError(
            "Beside those that the request names, some images are not those that the run was trained on. "
            f"Name their patients too, or restore them. {ACCEPT}\n  " + abridged(details, separator="\n  ")
        )


def describe_changes(changes: DataChanges) -> str:
    """Return `changes` in words, such as "3 new images, 2 deleted"."""
    counts = {"new": changes.new, "deleted": changes.missing, "with another file or label": changes.altered}
    phrases = [f"{count:,} image{'s' * (count != 1)} {kind}" for kind, count in counts.items() if count]
    return ", ".join(phrases) + (f", such as {changes.examples[0]}" if changes.examples else "")


def _expected_digests(run: RunFolder, job_plan: Plan, known: Mapping[str, SiteRecord]) -> dict[str, str]:
    """Return the digest that each site's data must have. A site that is left out is not checked."""
    trained_on = {name: site.digest for name, site in known.items()}
    if job_plan.unlearn:
        return trained_on
    # Retrains must see the data that the latest request's recovery saw.
    remaining = run.timeline().remaining()
    return trained_on | remaining if job_plan.trials else remaining


def _describe(before: SiteRecord, after: SiteRecord, changes: DataChanges) -> str:
    if changes:
        return describe_changes(changes)
    if before.size != after.size:
        return f"it had {before.size:,} images, and now has {after.size:,}"
    if before.counts == after.counts:
        return "as many images, but other files or labels"
    return "as many images, but other labels or splits"
