"""Carries out a job at the server: which Strategy runs, from which weights, into which folder."""

from dataclasses import replace
from importlib import import_module

from flwr.serverapp import Grid

from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import abridged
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
from iff_fcu_app.jobs.planning.requirements import mixup_source
from iff_fcu_app.jobs.training import train_more, train_origin
from iff_fcu_app.jobs.unlearning import run_request
from iff_fcu_app.report.page import write_report
from strategies.transport.consent import pool_counts
from strategies.transport.federation import Federation


def run_job(job: JobName, settings: Settings, run: RunFolder, grid: Grid) -> None:
    settings = resolve_settings(job, settings, run)
    plan(job, settings, run)  # before the lock, which would create the folder
    with run.locked():
        if not (todo := plan(job, settings, run)):
            return
        events.progress("Starting the sites", 0, 1)
        if todo.train or todo.retrains or todo.trials:
            import_module("iff_fcu_app.ml.models")  # takes seconds, which pass anyway while Ray starts
        federation = Federation(
            grid, settings := todo.settings, todo.site_registry, _optional_sites(job, todo, run)
        )
        if not todo.site_registry:
            settings = with_leaving_site(job, settings, federation.names)
        changed = changed_sites(run, todo, federation.sites)
        events.progress("Starting the sites", 1, 1)
        events.note(
            f"{len(federation.sites)} sites compute on {abridged(federation.devices, separator='; ')}."
        )
        if edit := training_edit_warning(run, settings):
            events.note(f"Warning: {edit}")
        for each in settings_of_methods(
            replace(todo, settings=settings)
        ):  # before any training or any record
            if mixup_source(each) == "brokered":
                pool_counts(federation, each, [site for site in federation.sites if site not in each.leaving])
        if todo.train:
            train_origin(federation, settings, run, quorum=settings.compute.quorum)
        federation = federation.for_model(run.spec(), run.manifest().markers)
        if todo.trials:
            return run_trials(federation, settings, run, todo.trials)
        try:
            if todo.more:
                train_more(federation, settings, run)
            if todo.unlearn and not run_request(federation, settings, run, todo.query, changed):
                return events.note(DONE_ALREADY)
            if todo.audit and (request := run.latest()):
                # A request must not wait for retraining, but uses what earlier audits have left.
                ready = len(run.retrains(request.record.remaining).finished())
                retrains = ready if job == "unlearn" else settings.audit.retrains
                request.add_audit(audit_request(federation, settings, run, request, retrains))
        finally:  # after a failure too, so that no page tells of a model that is no longer current
            if run.latest() or run.report.exists():
                write_report(run, run.report)


def _optional_sites(job: JobName, todo: Plan, run: RunFolder) -> dict[str, SiteRecord]:
    """The sites as the run knows them, if a quorum may begin without some."""
    if not (job in ("train", "train-more") and todo.settings.compute.quorum and todo.site_registry):
        return {}
    known, remaining = run.timeline().trained_on(), run.timeline().remaining()
    return {site: known[site].model_copy(update={"digest": digest}) for site, digest in remaining.items()}
