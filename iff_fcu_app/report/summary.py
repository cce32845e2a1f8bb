"""Gathers what a run folder holds into one `Summary`, which the API returns and `--json` prints."""

from collections.abc import Collection, Iterator, Sequence
from datetime import date, datetime
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

from iff_fcu_app.audit import basis
from iff_fcu_app.audit.losses import losses
from iff_fcu_app.audit.recall import to_recall
from iff_fcu_app.core.config import CLASSIFICATION, short_name
from iff_fcu_app.core.metrics import Evaluation, over_sites, paper_metrics
from iff_fcu_app.core.sites import Ticket
from iff_fcu_app.core.store.audit_record import Audit, Basis, Effect, Verdict
from iff_fcu_app.core.store.chain import MODEL
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Progress, Result
from iff_fcu_app.core.store.export_record import ExportRecord
from iff_fcu_app.core.store.files import now, size_of
from iff_fcu_app.core.store.purge_record import PurgeRecord
from iff_fcu_app.core.store.request import RECORD, Filing, Request
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.core.tasks.task import Task
from iff_fcu_app.report.next_step import next_step

Role = Literal["origin", "reference", "candidate"]
RequestState = Literal["open", "held", "withheld", "served", "replaced"]
OUTDATED_AUDIT = "The model has been trained further since this audit. `iff-fcu audit` checks it again."
EARLIER_REQUEST = (
    "Another request has changed the model since this audit. `iff-fcu audit --site NAME` checks it again."
)


class Scores(BaseModel, frozen=True):
    """One model's scores, in percent. A score is None if there is nothing to measure it on.

    Outside classification, the accuracies and macro-F1 are None, and each error is 100 minus the task's
    score.

    Attributes:
        model: `origin`, `retrain`, or the name of the method that made the model.
        role: `origin` for the model from before the request, `reference` for the models that were retrained
            without the removed images, or `candidate` for an unlearned model.
        score: The task's headline score on the test images, such as macro-F1 or Dice.
        accuracy: The share of the test images that are classified rightly.
        macro_f1: The mean of the classes' F1 scores on the test images.
        balanced_accuracy: The mean of the classes' accuracies on the test images.
        error_test: The error rate on the test images (Error^t).
        error_retain: The error rate on the remaining sites' training images (Error^r).
        error_forget: The error rate on the removed training images (Error^f).
        deviation: `error_forget` minus the reference's, with its sign. None without retrains.
        accuracy_forgotten: If classes are removed, the accuracy on their test images, or the task's score.
        accuracy_retained: If classes are removed, the same for the other classes.
        basis: `exact` if the record proves that no removed image has reached this model's weights, or else
            `approximate`. It is None for Origin, from which nothing has been removed.
    """

    model: str
    role: Role
    score: float | None = None
    accuracy: float | None = None
    macro_f1: float | None = None
    balanced_accuracy: float | None = None
    error_test: float | None = None
    error_retain: float | None = None
    error_forget: float | None = None
    deviation: float | None = None
    accuracy_forgotten: float | None = None
    accuracy_retained: float | None = None
    basis: Basis | None = None


class Row(Scores, frozen=True):
    """One row of a summary's table: the `Scores` of one model, or the mean scores of the retrains.

    Attributes:
        seconds: The time that it took to make the model. Origin's is always that of the first training, and
            the candidate's leaves out any further training.
        verdict: The audit's verdict. Only the candidate has one, and only if it has been audited since its
            last further training.
    """

    seconds: float
    verdict: Verdict | None = None


class SiteStatus(BaseModel, frozen=True):
    """One site of a run, or a part that has been removed from a site.

    Attributes:
        name: The name of the site or the part.
        train: The number of training images.
        validation: The number of validation images.
        test: The number of test images.
        skipped: The number of unreadable images that were left out.
        removed: Whether a served request has removed it from the model.
    """

    name: str
    train: int
    validation: int
    test: int
    skipped: int
    removed: bool


class TrainingStatus(BaseModel, frozen=True):
    """How far a training has come.

    Attributes:
        finished: Whether its model is complete.
        rounds_done: The number of rounds that have been completed.
        rounds: The number of rounds in all. It is 0 for a model that was trained elsewhere.
        absent: By site, the rounds in which a quorum went on without that site.
    """

    finished: bool
    rounds_done: int
    rounds: int
    absent: dict[str, list[int]] = {}


class FurtherStatus(TrainingStatus, frozen=True):
    """How far one further training by `train-more` has come. `rounds` counts only the rounds that it adds.

    Attributes:
        to_round: The round at which it ends, counted from the start of the first training.
        after: The `site` of the request that it followed, or None if it came before any request.
        joined: The sites that joined the run with it.
        changed: The other sites whose new or changed data it accepted.
        held: Whether its model is complete, but has not become the current one.
    """

    to_round: int
    after: str | None
    joined: list[str] = []
    changed: list[str] = []
    held: bool = False


class HeldModel(BaseModel, frozen=True):
    """A finished model that waits for `approve`, because it was held or has collapsed.

    Attributes:
        path: Its file.
        score: The task's headline score on the validation images, in percent.
        score_before: That of the model that it was made from.
        losses: If it is a request's, the classes and sites that would fare worse.
    """

    path: Path
    score: float | None
    score_before: float | None
    losses: list[Effect] = []


class RequestStatus(TrainingStatus, frozen=True):
    """One attempt at a request to remove some sites, or a part of one site.

    Attributes:
        number: The attempt's place among all attempts, from 1, by which commands name it.
        finished: Whether the request was served, even if it has since been replaced.
        rounds: The number of rounds that it took or, until its model is complete, the most that it can take.
        site: What leaves, in words, such as "Graz and Leeds".
        sites: The name of each site that leaves, or the part's name.
        part: A description of the images that leave, or None if the request names whole sites.
        classes: The classes that the request removes from every site, if that is what it does.
        method: The name of the unlearning method.
        choice: Why `auto` chose that method, or None if the operator chose it.
        reference: The operator's own text from `--reference`, which may be empty.
        state: `open` until it finishes, `held` while its model waits for approval, `withheld` if that model
            collapsed, `served` once it has become the current one, or `replaced` if the request was redone.
        received: When the request was received, in UTC. By default, that is the time of its first attempt.
        retrain_by: The day by which a retrain is due, as long as the removal is approximate.
        overdue: Whether that day has passed.
        filings: The single requests, if they have come from a table or from the sites.
        unconfirmed: After a purge, the sites that may still hold its images, having given no receipt.
        collapse: A description of the model's collapse, if it collapsed. If the request was served all the
            same, the operator insisted.
        basis: Whether the removal is `exact` or `approximate`: in the current model if it is `served`, or
            else in its own.
        verdict: The verdict of its latest audit, if it has been audited.
        rules: The version of the rules that gave that verdict.
        current: Whether that verdict is about the run's current model.
        purged: Whether a purge has been run since it was served.
        record: The path of its `request.json`.
        retrains: The number of retrains that serve as the reference in its table and its audit.
        copies: The remaining sites that also held some of the removed images.
        changed: The sites whose data was no longer that of the training.
    """

    number: int
    site: str
    sites: list[str]
    part: str | None
    classes: list[str] = []
    method: str
    choice: str | None
    reference: str
    state: RequestState
    received: datetime
    retrain_by: date | None = None
    overdue: bool = False
    filings: list[Filing] = []
    unconfirmed: list[str] = []
    collapse: str | None
    basis: Basis
    verdict: Verdict | None
    rules: int | None
    current: bool
    purged: bool
    record: Path
    retrains: int
    copies: list[str]
    changed: list[str]


class StaleFile(BaseModel, frozen=True):
    """A file or a folder that still holds a removed site.

    Attributes:
        path: Where it is.
        kind: `model` for an earlier model or history in the run folder, `sums` for sums that have outlasted
            their request, `log` for logs and evaluations, or `cache` for cached data. `purge` deletes those.
            A `checkpoint` is the user's own imported file, which is never deleted.
        bytes: Its size.
    """

    path: Path
    kind: Literal["model", "sums", "log", "cache", "checkpoint"]
    bytes: int


class Summary(BaseModel, frozen=True):
    """The state of a run, with the scores and the audit of one removal, which is usually the latest.

    Attributes:
        run: The run folder.
        task: The name of its task.
        headline: The name of that task's `score`.
        busy: Whether a job is working in that folder.
        training: The progress of the first training.
        further: The progress of each further training, in order.
        sites: Every site, and every part that has been removed from one.
        requests: Every attempt at a request, in the order of arrival.
        forgotten: The `site` of the request that `rows` and `audit` describe, or None if no request has been
            served. This is a name, and not a verdict.
        rows: The table of scores: the model from before the request, the mean of the retrains if there are
            any, and last the unlearned model. Before any removal, Origin has the only row. The table is
            empty until the first training has finished.
        audit: The latest audit of that request, with its verdict, reasons and checks, if there is one.
        losses: The classes and sites whose test images fare worse after that request, beyond chance.
        next_step: If the verdict is `inconclusive`, a sentence with the command that would settle it.
        warning: A warning if the verdict is not about the current `model.safetensors`.
        history_bytes: The size of what the first training has kept of the sites' updates.
        central_test: Whether the test scores in `rows` are on a central test set, and not at the sites.
        sums_bytes: The size of the sites' sums if the backbone is frozen, or else None.
        removed_sums: With a frozen backbone and a served request, whether the sums of the removed data are
            `deleted`, or are still `stored` because a request was cut short.
        leftovers: The stale files on this machine, which still hold a removed site.
        purge: The record of the latest purge, with the sites' receipts.
        exports: Every export of a model.
        recall: Those of them that may hold removed data, and have not been recalled.
        held: The model that waits for approval, if one does.
        filed: The requests that real sites have filed, and that have not been served.
        report: The path of the HTML report, if it has been written.

    Example:
        summary = api.unlearn("runs/demo", site="site-2")
        print(summary.rows[-1].macro_f1, summary.audit.verdict)
    """

    run: Path
    task: str = CLASSIFICATION
    headline: str = "Macro-F1"
    busy: bool
    training: TrainingStatus
    further: list[FurtherStatus]
    sites: list[SiteStatus]
    requests: list[RequestStatus]
    forgotten: str | None
    rows: list[Row]
    audit: Audit | None
    losses: list[Effect] = []
    next_step: str | None = None
    warning: str | None
    history_bytes: int
    central_test: bool = False
    sums_bytes: int | None = None
    removed_sums: Literal["deleted", "stored"] | None = None
    leftovers: list[StaleFile] = []
    purge: PurgeRecord | None = None
    exports: list[ExportRecord] = []
    recall: list[ExportRecord] = []
    held: HeldModel | None = None
    filed: list[Ticket] = []
    report: Path | None

    @property
    def score_name(self) -> str:
        """The `headline`, or nothing in classification, whose tables have other scores."""
        return "" if self.task == CLASSIFICATION else self.headline

    @property
    def shown(self) -> RequestStatus | None:
        """The request that `rows` describe, or None if no request has been served."""
        for request in self.requests:
            if request.site == self.forgotten and request.state == "served":
                return request
        return None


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
