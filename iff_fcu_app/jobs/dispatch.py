"""Runs a job at the server: it locks the run folder, finds the sites, and takes the planned steps."""

from dataclasses import replace
from importlib import import_module

from flwr.serverapp import Grid

from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import SiteRecord
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.auditing import audit_request
from iff_fcu_app.jobs.comparing import run_trials
from iff_fcu_app.jobs.planning.data_changes import changed_sites
from iff_fcu_app.jobs.planning.plan import (
    DONE_ALREADY,
    JobName,
    Plan,
    plan,
    resolve_settings,
    settings_of_methods,
    training_edit_warning,
    with_leaving_site,
)
from iff_fcu_app.jobs.planning.requirements import mixup_source, needs_of
from iff_fcu_app.jobs.training import train_more, train_origin
from iff_fcu_app.jobs.unlearning import run_request
from iff_fcu_app.report.page import write_report
from strategies.frozen_features import compute_features
from strategies.transport.consent import pool_counts
from strategies.transport.federation import Federation


def run_job(job: JobName, settings: Settings, run: RunFolder, grid: Grid) -> None:
    """Take the steps that a job still needs. If the job has been done already, nothing happens.

    Args:
        job: The job's name.
        settings: Its settings.
        run: Its run folder, which stays locked until the job ends.
        grid: Flower's way to the sites' nodes.

    Raises:
        InputError: The job is refused.
        JobError: The job failed, or its model collapsed.
    """
    settings = resolve_settings(job, settings, run)
    plan(job, settings, run)  # refuses bad input before the lock, which would create the folder
    with run.locked():
        job_plan = plan(job, settings, run)
        if not job_plan:
            return
        if run.origin.finished and (fault := run.changed_backbone()):
            raise InputError(fault)
        federation, job_plan, changed = _start_sites(job, job_plan, run, grid)
        settings = job_plan.settings
        if edit := training_edit_warning(run, settings):
            events.note(f"Warning: {edit}")
        _check_consent(federation, job_plan)  # before any training or any record
        if job_plan.train:
            train_origin(federation, settings, run, quorum=settings.compute.quorum)
        federation = federation.for_model(run.spec(), run.manifest().markers)
        if settings.model.freeze:
            compute_features(federation, run.initial_weights())
        if job_plan.trials:
            run_trials(federation, settings, run, job_plan.trials)
            return
        try:
            _update_and_audit(job, job_plan, federation, run, changed)
        finally:  # after a failure too, so that no report describes a model that is no longer current
            if run.latest() or run.report.exists():
                write_report(run, run.report)


def _start_sites(
    job: JobName, job_plan: Plan, run: RunFolder, grid: Grid
) -> tuple[Federation, Plan, tuple[str, ...]]:
    """Discover the sites, and check their data against the run.

    Returns:
        The sites, the plan, and the names of the sites whose changed data has been accepted. A new run
        learns its sites' names only here, so its plan comes back with the leaving sites filled in.
    """
    events.progress("Starting the sites", 0, 1)
    if job_plan.train or job_plan.retrains or job_plan.trials:
        import_module("iff_fcu_app.ml.models")  # takes seconds, which pass anyway while Ray starts
    settings = job_plan.settings
    federation = Federation(grid, settings, job_plan.site_registry, _optional_sites(job, job_plan, run))
    if not job_plan.site_registry:
        settings = with_leaving_site(job, settings, federation.names)
    changed = changed_sites(run, job_plan, federation.sites)
    events.progress("Starting the sites", 1, 1)
    events.note(f"{len(federation.sites)} sites compute on {abridged(federation.devices, separator='; ')}.")
    return federation, replace(job_plan, settings=settings), changed


def _optional_sites(job: JobName, job_plan: Plan, run: RunFolder) -> dict[str, SiteRecord]:
    """Return the remaining sites as the run knows them, if a quorum may begin without some of them."""
    if not (job in ("train", "train-more") and job_plan.settings.compute.quorum and job_plan.site_registry):
        return {}
    timeline = run.timeline()
    known = timeline.trained_on()
    return {
        site: known[site].model_copy(update={"digest": digest})
        for site, digest in timeline.remaining().items()
    }


def _check_consent(federation: Federation, job_plan: Plan) -> None:
    """Refuse the job if one of its methods would broker images that the remaining sites cannot share."""
    for settings in settings_of_methods(job_plan):
        site_leaves = not federation.sites.keys().isdisjoint(settings.leaving)
        labelled = site_leaves and "retain-data" in needs_of(settings)
        if labelled or mixup_source(settings) == "brokered":
            remaining = [site for site in federation.sites if site not in settings.leaving]
            pool_counts(federation, settings, remaining, labelled)  # raises unless all of them consent


def _update_and_audit(
    job: JobName, job_plan: Plan, federation: Federation, run: RunFolder, changed: tuple[str, ...]
) -> None:
    """Take the planned steps that follow Origin's training: further training, a request and its audit."""
    settings = job_plan.settings
    if job_plan.more:
        train_more(federation, settings, run)
    if job_plan.unlearn:
        served = run_request(federation, settings, run, job_plan.selection, changed)
        if not served:
            events.note(DONE_ALREADY)
            return
    if job_plan.audit and (request := run.timeline().request_for(settings.leaving)):
        # A request must not wait for retraining, but uses the retrains that earlier audits have left.
        finished_retrains = len(run.retrains(run.timeline().remaining()).finished())
        retrains = finished_retrains if job == "unlearn" else settings.audit.retrains
        request.add_audit(audit_request(federation, settings, run, request, retrains))
