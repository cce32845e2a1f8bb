"""Carries out a job at the server: which Strategy runs, from which weights, into which folder."""

from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

from flwr.serverapp import Grid

from iff_fcu_app.audit.utility import collapse
from iff_fcu_app.auditor import Auditor
from iff_fcu_app.config import METHODS, Settings
from iff_fcu_app.core import events
from iff_fcu_app.core.files import file_digest
from iff_fcu_app.core.marker import marker_labels
from iff_fcu_app.core.request import RequestRecord, now
from iff_fcu_app.core.store import Manifest, RunFolder
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.errors import JobError, abridged
from iff_fcu_app.jobs import JobName, changed_sites, plan, with_leaving_site
from iff_fcu_app.report.page import write_report
from strategies.fedavg import FedAvg
from strategies.federation import Federation


def carry_out(job: JobName, settings: Settings, run: RunFolder, grid: Grid) -> None:
    plan(job, settings, run)  # before the lock, which would create the folder
    with run.held():
        if not (todo := plan(job, settings, run)):
            return
        events.progress("Starting the sites", 0, 1)
        if todo.train or (job != "unlearn" and settings.audit.retrains):
            import_module("iff_fcu_app.core.models")  # takes seconds, which pass anyway while Ray starts
        federation = Federation(grid, settings, todo.roster)
        settings = with_leaving_site(job, settings, federation.names)
        changed = changed_sites(run, settings, todo, federation.sites)
        # Training that has begun resumes from its own checkpoint.
        start = _begin(federation, settings, run) if todo.train and run.origin.progress() is None else {}
        federation.spec, federation.markers = run.spec(), run.manifest().markers
        events.progress("Starting the sites", 1, 1)
        events.note(
            f"{len(federation.sites)} sites compute on {abridged(federation.devices, separator='; ')}."
        )
        if todo.train:
            weights, result = FedAvg(federation, settings).run(start, run.origin)
            run.publish(weights)
            run.origin.finish(weights, result)
        try:
            if todo.unlearn:
                _serve_request(federation, settings, run, changed)
            if todo.audit:
                request = run.served()[-1]
                # A request must not wait for retraining, but uses what earlier audits have left.
                ready = len(run.retrains(request.record.remaining).finished())
                retrains = ready if job == "unlearn" else settings.audit.retrains
                request.audited(Auditor(federation, settings, run, request).audit(retrains))
        finally:  # after a failure too, so that no page tells of a model that is no longer current
            if run.served():
                write_report(run, run.report)


def _begin(federation: Federation, settings: Settings, run: RunFolder) -> Weights:
    """Start the run folder, and return the weights that Origin starts from."""
    from iff_fcu_app.core.models import describe_model
    from iff_fcu_app.core.starting_weights import starting_weights

    spec, checkpoint = describe_model(settings, federation.classes), settings.model.checkpoint
    initial, start = starting_weights(spec, settings)
    digest = file_digest(Path(checkpoint)) if checkpoint else None
    markers = marker_labels(settings.planting(federation.names), federation.sites)
    manifest = Manifest(
        settings=settings,
        classes=spec.classes,
        sites=federation.sites,
        checkpoint_digest=digest,
        markers=markers,
    )
    run.begin(manifest, spec, initial)
    if markers:
        events.note(f"A marker, which is a deliberate backdoor, is planted by {abridged(list(markers))}.")
    if checkpoint:
        events.note(
            f"Origin is {checkpoint}, with no further training. Its outputs are read in the order "
            f"{abridged(spec.classes, 30)}; data.classes sets another."
        )
    return start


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
            method=options.method,
            reference=options.reference or (attempts[-1].reference if attempts else ""),
            received=attempts[0].received if attempts else now(),
            model_before=before.digest(),
            remaining=remaining,
            copies=tuple(copies),
            changed=changed,
            settings=settings,
        )
    )
    if not request.stage.finished:
        method = resolve_name(METHODS[options.method])(federation, settings, run.initial_weights())
        request.stage.finish(*method.run(before.model(), request.stage))
    fall = collapse(before.result().evaluation, request.stage.result().evaluation, remaining)
    outcome = {"model_after": request.stage.digest(), "collapse": fall}
    if fall and not options.insist:
        request.amended(**outcome)
        raise JobError(
            f"The unlearned model has collapsed, so the current model stays as it was. {fall} Repeat the "
            "request with another method, a lower unlearn.learning-rate or more recover.rounds. To take "
            "this model all the same, add --insist."
        )
    # In this order, a request never counts as served while the old model is still the current one.
    run.publish(request.stage.model())
    request.amended(**outcome, served=now())
