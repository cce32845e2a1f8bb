"""Gathers what a run folder holds into one `Summary`."""

from collections.abc import Collection, Iterator, Sequence
from statistics import fmean
from typing import Literal

from iff_fcu_app.audit import basis
from iff_fcu_app.audit.losses import losses
from iff_fcu_app.audit.recall import to_recall
from iff_fcu_app.core.config import short_name
from iff_fcu_app.core.metrics import Evaluation, over_sites, paper_metrics
from iff_fcu_app.core.store.audit_record import Effect
from iff_fcu_app.core.store.chain import MODEL
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Progress, Result
from iff_fcu_app.core.store.files import now, size_of
from iff_fcu_app.core.store.request import RECORD, Request
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.core.tasks.task import Task
from iff_fcu_app.report.next_step import next_step
from iff_fcu_app.report.summary import (
    FurtherStatus,
    HeldModel,
    RequestState,
    RequestStatus,
    Role,
    Row,
    SiteStatus,
    Summary,
    TrainingStatus,
)

OUTDATED_AUDIT = "The model has been trained further since this audit. `iff-fcu audit` checks it again."
EARLIER_REQUEST = (
    "Another request has changed the model since this audit. `iff-fcu audit --site NAME` checks it again."
)


def summarise(run: RunFolder, leaving: Sequence[str] = ()) -> Summary:
    """Read a run folder, and return its summary.

    Args:
        run: The run folder.
        leaving: The sites whose removal the rows and the audit are to describe. If no served request removed
            exactly these, the latest removal is described.

    Raises:
        InputError: A record is not as the run's chain has it.
    """
    run.check_record(models=False)
    timeline, task = run.timeline(), run.task()
    requests = run.requests()
    shown = timeline.request_for(leaving) or run.latest()
    audit = shown.record.audit if shown else None
    mismatch = run.mismatch()
    audit_warning = None
    if shown and audit and not timeline.has_current_audit(shown):
        audit_warning = EARLIER_REQUEST if timeline.later_request(shown) else OUTDATED_AUDIT
    frozen = timeline.manifest.settings.model.freeze
    removed_sums: Literal["deleted", "stored"] | None = None
    if frozen and timeline.served:
        removed_sums = "stored" if run.removed_ridge_sums() else "deleted"
    return Summary(
        run=run.path,
        task=short_name(timeline.manifest.settings.data.task),
        headline=task.headline,
        busy=run.busy(),
        training=_training_status(run.origin, timeline.manifest.settings.origin_rounds),
        further=list(_further_statuses(timeline)),
        sites=_site_statuses(timeline),
        requests=[_request_status(run, timeline, request, not mismatch) for request in requests],
        forgotten=shown.site if shown else None,
        rows=_score_rows(run, timeline, shown) if run.origin.finished or requests else [],
        audit=audit,
        losses=_losses(task, timeline, shown, _up_to_shown_model(timeline, shown).latest_model())
        if shown
        else [],
        exports=run.exports(),
        recall=[each for each in to_recall(run, timeline, timeline.served) if not each.recalled],
        next_step=next_step(run, shown, str(run.path)) if shown else None,
        warning=mismatch or audit_warning,
        history_bytes=size_of(run.history.folder),
        central_test=timeline.manifest.settings.sites.central_test,
        sums_bytes=size_of(run.ridge_sums.folder) if frozen else None,
        removed_sums=removed_sums,
        purge=next(reversed(run.purges()), None),
        held=_held_model(run, timeline),
        filed=run.waiting_tickets(),
        report=run.report if run.report.exists() else None,
    )


def _site_statuses(timeline: Timeline) -> list[SiteStatus]:
    """Return the status of each site and removed part. A site that has lost a part counts only its rest."""
    records, remaining = timeline.trained_on(), timeline.remaining()
    for request in timeline.served:
        for forget_set in request.record.parts:
            if remaining.get(forget_set.part.site) == forget_set.rest.digest:
                records[forget_set.part.site] = forget_set.rest
            if not (forget_set.removed.size or forget_set.removed.skipped):
                del records[forget_set.part.name]

    removed = timeline.removed()
    statuses = []
    for name in dict.fromkeys([*timeline.site_names(), *records]):
        record = records[name]
        split_sizes = {split: sum(counts) for split, counts in record.counts.items()}
        statuses.append(
            SiteStatus(name=name, removed=name in removed, skipped=len(record.skipped), **split_sizes)
        )
    return statuses


def _held_model(run: RunFolder, timeline: Timeline) -> HeldModel | None:
    """Return the model that `approve` would make the current one, if any waits."""
    waiting = run.waiting()
    if isinstance(waiting, Request):
        checkpoint, before = waiting.checkpoint, timeline.before(waiting.leaving).scores_before(waiting)
        sites = set(waiting.record.remaining)
    elif waiting:
        checkpoint, before = waiting.held, timeline.latest_model().result()
        sites = set(timeline.remaining())
    else:
        return None
    after, task = checkpoint.result(), run.task()
    sites &= before.evaluation.keys() & after.evaluation.keys()
    new, old = (
        task.scores(over_sites(each.evaluation, sites, "validation")).get("score") for each in (after, before)
    )
    lost = _losses(task, timeline, waiting, checkpoint) if isinstance(waiting, Request) else []
    return HeldModel(path=checkpoint.folder / MODEL, score=new, score_before=old, losses=lost)


def _losses(task: Task, timeline: Timeline, request: Request, model: CheckpointFolder) -> list[Effect]:
    """Return what `model`, which is that of `request` or a later one, has lost since before that request."""
    before = timeline.before(request.leaving).scores_before(request).evaluation
    after = model.result().evaluation

    def cases(evaluation: Evaluation, site: str) -> list[int]:
        return list(task.cases(over_sites(evaluation, [site], "test")))

    # A removed part is left out, since its classes are its patients' diagnoses.
    sites = [
        site
        for site in timeline.site_names()
        if site in before and site in after and cases(before, site) == cases(after, site)
    ]
    min_count = (request.record.audit or request.record.settings.audit).min_count
    return losses(task, before, after, sites, request.record.classes, min_count)


def _training_status(checkpoint: CheckpointFolder, rounds: int) -> TrainingStatus:
    """Return how far the model in `checkpoint` has come, out of its planned `rounds`."""
    progress = checkpoint.progress() or Progress()
    return TrainingStatus(
        finished=checkpoint.finished, rounds_done=progress.rounds, rounds=rounds, absent=progress.absent
    )


def _further_statuses(timeline: Timeline) -> Iterator[FurtherStatus]:
    """Yield the status of each further training that has finished, or that can still be resumed."""
    starts = timeline.checkpoints()  # Origin's, and then each served request's
    removals = [None, *(request.site for request in timeline.served)]
    round_reached = timeline.manifest.settings.origin_rounds
    known = set(timeline.manifest.sites)
    for removal, start in zip(removals, starts, strict=True):
        for checkpoint in start.further():
            # A further training that a later request has cut short can never be resumed.
            if checkpoint.finished or start is starts[-1]:
                to_round = int(checkpoint.folder.name)
                status = _training_status(checkpoint, to_round - round_reached)
                addition = checkpoint.addition()
                sites = list(addition.sites) if addition else []
                yield FurtherStatus(
                    **status.model_dump(),
                    to_round=to_round,
                    after=removal,
                    joined=[site for site in sites if site not in known],
                    changed=[site for site in sites if site in known],
                    held=checkpoint.held.finished and not checkpoint.finished,
                )
                if checkpoint.finished:
                    known.update(sites)
                    round_reached = to_round


def _request_status(run: RunFolder, timeline: Timeline, request: Request, on_record: bool) -> RequestStatus:
    """Return the status of `request`. `on_record` is whether model.safetensors is the model on record."""
    record = request.record
    if request.checkpoint.finished:
        rounds = request.checkpoint.result().rounds
    else:
        rounds = request.planned_rounds(timeline.before(request.leaving).further())
    state = _request_state(timeline, request)
    if state == "served":
        proof = basis.of_latest_model(request, timeline)
    else:
        proof = basis.of_request(record, timeline.before(request.leaving))
    retrain_by = (
        record.retrain_by if state == "served" and basis.needs_retraining(request, timeline) else None
    )
    return RequestStatus(
        number=request.number,
        retrain_by=retrain_by,
        overdue=bool(retrain_by and retrain_by < now().date()),
        filings=list(record.filings),
        unconfirmed=run.unconfirmed(request) if record.purged else [],
        finished=record.served is not None,
        rounds_done=_training_status(request.checkpoint, rounds).rounds_done,
        rounds=rounds,
        site=request.site,
        sites=list(request.leaving),
        part=record.described,
        classes=list(record.classes),
        method=request.method,
        choice=record.choice,
        reference=record.reference,
        state=state,
        received=record.received,
        collapse=record.collapse,
        basis=proof.basis,
        verdict=record.audit.verdict if record.audit else None,
        rules=record.audit.rules if record.audit else None,
        current=on_record and state == "served" and timeline.has_current_audit(request),
        purged=record.purged is not None,
        record=request.checkpoint.folder / RECORD,
        retrains=len(references(run, timeline, request)),
        copies=list(record.copies),
        changed=list(record.changed),
    )


def _request_state(timeline: Timeline, request: Request) -> RequestState:
    if any(served.checkpoint.folder == request.checkpoint.folder for served in timeline.served):
        return "served"
    if request.record.served:
        return "replaced"
    if request.record.held:
        return "held"
    if request.open:
        return "open"
    return "withheld"


def references(run: RunFolder, timeline: Timeline, request: Request) -> list[CheckpointFolder]:
    """Return the finished retrains that serve as a request's reference.

    Args:
        run: The run folder.
        timeline: The run's timeline. The retrains must have had the same further training as the model.
        request: The request. If it has been audited, no more retrains are returned than its audit used.
    """
    shown = _up_to_shown_model(timeline, request)
    retrains = run.retrains(shown.remaining(), shown.further()).finished()
    if audit := request.record.audit:
        return retrains[: audit.retrains]
    return retrains


def _up_to_shown_model(timeline: Timeline, request: Request) -> Timeline:
    """Return the timeline that ends with the model in the table of `request`.

    That is the request's own model after any further training, unless it has been audited on a later one.
    """
    if timeline.has_current_audit(request) and timeline.later_request(request):
        return timeline
    return timeline.before(request.leaving).then(request)


def _score_rows(run: RunFolder, timeline: Timeline, request: Request | None) -> list[Row]:
    """Return the table of scores for `request`, or Origin's row alone if it is None.

    The scores of Origin and the candidate are those after any further training, but their seconds are only
    those of the first training and of the request.
    """
    task = run.task()
    training_seconds = run.origin.result().seconds
    if request is None:
        origin = _with_seconds(run.origin.latest_model().result(), training_seconds)
        return [_mean_row(task, "origin", "origin", [origin], origin.evaluation, ())]

    origin = _with_seconds(timeline.before(request.leaving).scores_before(request), training_seconds)
    shown = _up_to_shown_model(timeline, request)
    candidate = _with_seconds(shown.latest_model().result(), request.checkpoint.result().seconds)
    retrains = [checkpoint.result() for checkpoint in references(run, timeline, request)]
    # Every row is measured on the same sites: those that scored every one of the models.
    others = [origin, *retrains]
    sites = [site for site in candidate.evaluation if all(site in result.evaluation for result in others)]
    sites = [site for site in sites if site in request.leaving or site in shown.remaining()]

    classes = [timeline.manifest.classes.index(name) for name in request.record.classes]
    origin_row = _mean_row(task, "origin", "origin", [origin], sites, request.leaving, classes)
    candidate_row = _mean_row(task, request.method, "candidate", [candidate], sites, request.leaving, classes)
    audit = request.record.audit
    verdict = audit.verdict if audit and shown.has_current_audit(request) else None
    proof = basis.of_latest_model(request, shown)
    candidate_row = candidate_row.model_copy(update={"verdict": verdict, "basis": proof.basis})
    if not retrains:
        return [origin_row, candidate_row]

    reference_row = _mean_row(task, "retrain", "reference", retrains, sites, request.leaving, classes)
    proof = basis.of_references(request, shown)
    reference_row = reference_row.model_copy(update={"basis": proof.basis})
    rows = [origin_row, reference_row, candidate_row]
    baseline = reference_row.error_forget
    if baseline is None:
        return rows
    return [row.model_copy(update={"deviation": (row.error_forget or 0) - baseline}) for row in rows]


def _with_seconds(result: Result, seconds: float) -> Result:
    return result.model_copy(update={"seconds": seconds})


def _mean_row(
    task: Task,
    model: str,
    role: Role,
    results: Sequence[Result],
    sites: Collection[str],
    leaving: Collection[str],
    classes: Collection[int] = (),
) -> Row:
    """Return a row with the means of `results` at `sites`. A score that any result lacks is left out.

    `leaving` has the removed sites and parts, and `classes` the numbers of any classes that left everywhere.
    """
    all_scores = [
        paper_metrics(task, result.evaluation, sites, leaving, result.central, classes) for result in results
    ]
    means = {}
    for name in all_scores[0]:
        if all(name in each for each in all_scores):
            means[name] = fmean(each[name] for each in all_scores)
    seconds = fmean(result.seconds for result in results)
    return Row.model_validate({"model": model, "role": role, "seconds": seconds, **means})
