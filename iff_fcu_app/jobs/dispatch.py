"""Runs a job at the server: it locks the run folder, finds the sites, and takes the planned steps."""

from dataclasses import replace
from importlib import import_module

from flwr.serverapp import Grid

from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import SiteRecord
from iff_fcu_app.core.store import signing
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.upgrade import upgrade
from iff_fcu_app.jobs.assigning import Accepted, assign
from iff_fcu_app.jobs.auditing import audit_request
from iff_fcu_app.jobs.comparing import run_trials
from iff_fcu_app.jobs.contacting import collect_filed, collect_receipts, note_filed
from iff_fcu_app.jobs.evaluation.at_sites import evaluate_at_sites
from iff_fcu_app.jobs.planning.data_changes import changed_sites
from iff_fcu_app.jobs.planning.plan import (
    FROM_RECORDS,
    JobName,
    Plan,
    plan,
    resolve_settings,
    settings_of_methods,
    training_edit_warning,
    with_leaving_site,
)
from iff_fcu_app.jobs.planning.requirements import mixup_source, needs_of
from iff_fcu_app.jobs.training import begin_run, train_more, train_origin
from iff_fcu_app.jobs.unlearning import run_request
from iff_fcu_app.report.page import refresh_report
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
    if not run.begun:
        plan(job, settings, run)  # refuses bad input before the lock, which would create the folder
    with run.locked():
        job_plan = plan(job, settings, run)
        if not job_plan:
            return
        if run.origin.finished and (fault := run.changed_backbone()):
            raise InputError(fault)
        if run.begun and not run.manifest().run_id:
            upgrade(run)
            job_plan = plan(job, settings, run)
        _warn_of_another_key(run)
        if job in FROM_RECORDS:
            (collect_receipts if job == "purge" else collect_filed)(grid, settings, run)
            return
        federation, job_plan, changed = _start_sites(job, job_plan, run, grid)
        settings = job_plan.settings
        if edit := training_edit_warning(run, settings):
            events.note(f"Warning: {edit}")
        _check_consent(federation, job_plan)  # before any training or any record
        if job_plan.train and run.origin.progress() is None:
            begin_run(federation, settings, run)
        # A solved head has no order of training to replay.
        phase = 0 if settings.model.freeze else len(run.timeline().further()) + job_plan.more
        accepted = assign(federation, run, changed, job_plan.joining, phase)
        note_filed(run, federation.filed)
        if job == "upgrade":
            return
        if job_plan.train:
            train_origin(federation, settings, run, quorum=settings.compute.quorum)
        federation = federation.for_model(run.spec(), run.manifest().markers)
        if settings.model.freeze:
            compute_features(federation, run.initial_weights())
        if job == "evaluate":
            evaluate_at_sites(federation, settings, run)
            return
        if job_plan.trials:
            run_trials(federation, settings, run, job_plan.trials)
            return
        try:
            _update_and_audit(job, job_plan, federation, run, accepted)
        finally:  # after a failure too, so that no report describes a model that is no longer current
            if run.latest() or run.report.exists():
                refresh_report(run)


def _warn_of_another_key(run: RunFolder) -> None:
    """Tell the user if the chain's last link was signed by another key than the one that signs now."""
    if run.chain.begun and (key := run.chain.links()[-1].key) != signing.own_public_key():
        events.note(
            f"Warning: the run's record was last signed by another key ({signing.key_fingerprint(key)}) than "
            f"{signing.key_file()}. That is expected only if the run has come from another machine or user."
        )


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
    changed = changed_sites(run, job_plan, federation.sites, federation.changes)
    events.progress("Starting the sites", 1, 1)
    events.note(f"{len(federation.sites)} sites compute on {abridged(federation.devices, separator='; ')}.")
    return federation, replace(job_plan, settings=settings), changed


def _optional_sites(job: JobName, job_plan: Plan, run: RunFolder) -> dict[str, SiteRecord]:
    """Return the remaining sites as the run knows them, if a quorum may begin without some of them."""
    if job_plan.settings.train_more.accept_new_data:  # every site must say what it has now
        return {}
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
    if job_plan.selection.queries and not job_plan.selection.to_ask:  # then only an exact method can run
        return
    for settings in settings_of_methods(job_plan):
        site_leaves = not federation.sites.keys().isdisjoint(settings.leaving)
        labelled = site_leaves and "retain-data" in needs_of(settings)
        if labelled or mixup_source(settings) == "brokered":
            remaining = [site for site in federation.sites if site not in settings.leaving]
            pool_counts(federation, settings, remaining, labelled)  # raises unless all of them consent


def _update_and_audit(
    job: JobName, job_plan: Plan, federation: Federation, run: RunFolder, accepted: Accepted
) -> None:
    """Take the planned steps that follow Origin's training: further training, a request and its audit."""
    settings = job_plan.settings
    if job_plan.more:
        train_more(federation, settings, run, accepted, job_plan.joining)
    if job_plan.unlearn:
        served = run_request(federation, settings, run, job_plan.selection, accepted)
        if not served:
            return
    if job_plan.audit and (request := run.timeline().request_for(settings.leaving)):
        # A request must not wait for retraining, but uses the retrains that earlier audits have left.
        finished_retrains = len(run.retrains(run.timeline().remaining()).finished())
        retrains = finished_retrains if job == "unlearn" else settings.audit.retrains
        request.add_audit(audit_request(federation, settings, run, request, retrains))
