"""Carries out a job at the server: which Strategy runs, from which weights, into which folder."""

from importlib import import_module

from flwr.serverapp import Grid

from iff_fcu_app.audit.utility import collapse
from iff_fcu_app.auditor import Auditor
from iff_fcu_app.comparer import run_trials
from iff_fcu_app.config import Settings, short_name
from iff_fcu_app.core import catalogue, events
from iff_fcu_app.core.request import RequestRecord, now
from iff_fcu_app.core.store import RunFolder
from iff_fcu_app.errors import JobError, abridged
from iff_fcu_app.jobs import JobName, changed_sites, edited_training, plan, resolved, with_leaving_site
from iff_fcu_app.origin import train_origin
from iff_fcu_app.report.page import write_report
from iff_fcu_app.unlearning import apply_method
from strategies.federation import Federation


def carry_out(job: JobName, settings: Settings, run: RunFolder, grid: Grid) -> None:
    settings = resolved(job, settings, run)
    plan(job, settings, run)  # before the lock, which would create the folder
    with run.held():
        if not (todo := plan(job, settings, run)):
            return
        events.progress("Starting the sites", 0, 1)
        if todo.train or todo.retrains or todo.trials:
            import_module("iff_fcu_app.core.models")  # takes seconds, which pass anyway while Ray starts
        federation = Federation(grid, settings, todo.roster)
        settings = with_leaving_site(job, settings, federation.names)
        changed = changed_sites(run, settings, todo, federation.sites)
        events.progress("Starting the sites", 1, 1)
        events.note(
            f"{len(federation.sites)} sites compute on {abridged(federation.devices, separator='; ')}."
        )
        if edit := edited_training(run, settings):
            events.note(f"Warning: {edit}")
        if todo.train:
            train_origin(federation, settings, run)
        federation.spec, federation.markers = run.spec(), run.manifest().markers
        if todo.trials:
            return run_trials(federation, settings, run, todo.trials)
        try:
            if todo.unlearn:
                _serve_request(federation, settings, run, changed)
            if todo.audit and (request := run.latest()):
                # A request must not wait for retraining, but uses what earlier audits have left.
                ready = len(run.retrains(request.record.remaining).finished())
                auditor = Auditor(federation, settings, run, request.record.remaining)
                request.audited(
                    auditor.audit_request(request, ready if job == "unlearn" else settings.audit.retrains)
                )
        finally:  # after a failure too, so that no page tells of a model that is no longer current
            if run.latest():
                write_report(run, run.report)


def _serve_request(
    federation: Federation, settings: Settings, run: RunFolder, changed: tuple[str, ...]
) -> None:
    site, options = settings.unlearn.site, settings.unlearn
    copies = federation.sites[site].copies
    if copies:
        holders = abridged([f"{count:,} at {other}" for other, count in copies.items()])
        events.note(
            f"Warning: copies of {site}'s images remain at other sites ({holders}), where the model can "
            "go on learning from them. `iff-fcu inspect` lists them."
        )
    if changed:
        events.note(f"Warning: going on with changed data at {abridged(changed)}. The request records that.")
    before, attempts = run.before(site), [r.record for r in run.requests() if r.site == site]
    remaining = {name: record.digest for name, record in federation.sites.items() if name != site}
    request = run.open_request(
        RequestRecord(
            site=site,
            method=short_name(options.method),
            code=catalogue.code_digest("method", options.method),
            reference=options.reference or (attempts[-1].reference if attempts else ""),
            received=attempts[0].received if attempts else now(),
            model_before=before.digest(),
            remaining=remaining,
            copies=tuple(copies),
            changed=changed,
            settings=settings,
        )
    )
    apply_method(federation, settings, run, before, request.stage)
    fall = collapse(before.result().evaluation, request.stage.result().evaluation, remaining)
    outcome = {"model_after": request.stage.digest(), "collapse": fall}
    if fall and not options.insist:
        request.amended(**outcome)
        raise JobError(
            f"The unlearned model has collapsed, so the current model stays as it was. {fall} Repeat the "
            "request with another method, more recover.rounds or a gentler setting, such as a lower "
            "unlearn.learning-rate for iff-fcu. To take this model all the same, add --insist."
        )
    # In this order, a request never counts as served while the old model is still the current one.
    run.publish(request.stage.model())
    request.amended(**outcome, served=now())
