"""What a run folder holds, as one value. Its JSON is what `--json` prints."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

from iff_fcu_app.core.metrics import paper_metrics
from iff_fcu_app.core.store.audit_record import Audit, Verdict
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Progress, Result
from iff_fcu_app.core.store.files import size_of
from iff_fcu_app.core.store.request import RECORD, Request
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline

Role = Literal["origin", "reference", "candidate"]
STALE = "The model has been trained further since this audit. `iff-fcu audit` checks it again."
RequestState = Literal["open", "withheld", "served", "replaced"]


class Scores(BaseModel, frozen=True):
    """One model's scores, in percent. None where there is nothing to measure."""

    model: str
    role: Role
    accuracy: float | None = None
    macro_f1: float | None = None
    balanced_accuracy: float | None = None
    error_test: float | None = None
    error_retain: float | None = None
    error_forget: float | None = None
    deviation: float | None = None  # error_forget minus the reference's


class Row(Scores, frozen=True):
    seconds: float
    verdict: Verdict | None = None  # of the candidate, once it is audited


class SiteStatus(BaseModel, frozen=True):
    name: str
    train: int
    validation: int
    test: int
    skipped: int  # unreadable images
    removed: bool


class TrainingStatus(BaseModel, frozen=True):
    finished: bool
    rounds_done: int
    rounds: int
    absent: dict[str, list[int]] = {}  # the rounds in which a quorum went on without each site


class FurtherStatus(TrainingStatus, frozen=True):
    to_round: int
    after: str | None  # the removal that it followed


class RequestStatus(TrainingStatus, frozen=True):
    site: str  # in words
    sites: list[str]  # each one that leaves, or the part's name
    part: str | None  # what a part was made of
    method: str
    choice: str | None  # why `auto` chose it
    reference: str
    state: RequestState
    received: datetime
    collapse: str | None
    verdict: Verdict | None
    purged: bool
    record: Path
    retrains: int  # the reference retrains in the table and the audit
    copies: list[str]  # the remaining sites that also held some of its images
    changed: list[str]  # the sites whose data was no longer that of the training


class StaleFile(BaseModel, frozen=True):
    """Something on disk that still holds a removed site."""

    path: Path
    kind: Literal["model", "cache", "checkpoint"]  # a checkpoint is the user's file, and never deleted
    bytes: int


class Summary(BaseModel, frozen=True):
    run: Path
    busy: bool  # a job is working in the folder
    training: TrainingStatus
    further: list[FurtherStatus]
    sites: list[SiteStatus]
    requests: list[RequestStatus]
    forgotten: str | None  # the site whose removal `rows` describe
    rows: list[Row]
    audit: Audit | None
    warning: str | None  # if the verdict is not about model.safetensors
    history_bytes: int  # of what training has kept of the sites' updates
    leftovers: list[StaleFile] = []  # empty at the server, which knows nothing of the sites' caches
    report: Path | None

    @property
    def shown(self) -> RequestStatus | None:
        """The request that `rows` describe."""
        return next((r for r in self.requests if (r.site, r.state) == (self.forgotten, "served")), None)


def summarise(run: RunFolder, leaving: Sequence[str] = (), stale_files: Sequence[StaleFile] = ()) -> Summary:
    """The rows describe the removal of `leaving`, or else the latest one."""
    now, requests = run.timeline(), run.requests()
    manifest, removed = now.manifest, now.removed()
    standing = {request.checkpoint.folder for request in now.served}
    shown = next((r for r in now.served if r.leaving == tuple(leaving)), run.latest())
    rests = {divided.part.site: divided.rest for r in now.served if (divided := r.record.part)}
    stale = shown and shown.record.audit and not _is_audited_as_it_is(now, shown)
    return Summary(
        run=run.path,
        busy=run.busy(),
        training=_training_status(run.origin, manifest.settings.origin_rounds),
        further=list(_further_statuses(now)),
        sites=[
            SiteStatus(
                name=name,
                removed=name in removed,
                skipped=len(record.skipped),
                **{k: sum(v) for k, v in record.counts.items()},
            )
            for name, record in (now.trained_on() | rests).items()
        ],
        requests=[
            _request_status(run, now, request, request.checkpoint.folder in standing) for request in requests
        ],
        forgotten=shown.site if shown else None,
        rows=_rows(run, now, shown) if run.origin.finished or requests else [],
        audit=shown.record.audit if shown else None,
        warning=run.mismatch() or (STALE if stale else None),
        history_bytes=size_of(run.history.folder),
        leftovers=list(stale_files),
        report=run.report if run.report.exists() else None,
    )


def _training_status(checkpoint: CheckpointFolder, rounds: int) -> TrainingStatus:
    progress = checkpoint.progress() or Progress()
    return TrainingStatus(
        finished=checkpoint.finished, rounds_done=progress.rounds, rounds=rounds, absent=progress.absent
    )


def _further_statuses(now: Timeline) -> Iterator[FurtherStatus]:
    done = now.manifest.settings.origin_rounds
    for after, start in zip(
        [None, *(request.site for request in now.served)], now.checkpoints(), strict=True
    ):
        for checkpoint in start.further():
            # One that a request has cut short can never be resumed.
            if checkpoint.finished or start is now.checkpoints()[-1]:
                end = int(checkpoint.folder.name)
                status = _training_status(checkpoint, end - done).model_dump()
                yield FurtherStatus(**status, to_round=end, after=after)
                done = end if checkpoint.finished else done


def _request_status(run: RunFolder, now: Timeline, request: Request, stands: bool) -> RequestStatus:
    record = request.record
    if request.checkpoint.finished:
        rounds = request.checkpoint.result().rounds
    else:
        rounds = request.planned_rounds(now.before(request.leaving).further())
    unserved: RequestState = "open" if request.open else "withheld"
    return RequestStatus(
        finished=record.served is not None,
        rounds_done=_training_status(request.checkpoint, rounds).rounds_done,
        rounds=rounds,
        site=request.site,
        sites=list(request.leaving),
        part=record.part.described if record.part else None,
        method=request.method,
        choice=record.choice,
        reference=record.reference,
        state="served" if stands else "replaced" if record.served else unserved,
        received=record.received,
        collapse=record.collapse,
        verdict=record.audit.verdict if record.audit else None,
        purged=record.purged is not None,
        record=request.checkpoint.folder / RECORD,
        retrains=len(references(run, now, request)),
        copies=list(record.copies),
        changed=list(record.changed),
    )


def references(run: RunFolder, now: Timeline, request: Request) -> list[CheckpointFolder]:
    audit = request.record.audit
    retrains = run.retrains(request.record.remaining, _further_after(now, request))
    return retrains.finished()[: audit.retrains if audit else None]


def _further_after(now: Timeline, request: Request) -> tuple[int, ...]:
    return now.before(request.leaving).then(request).further()


def _is_audited_as_it_is(now: Timeline, request: Request) -> bool:
    return request.record.audit is not None and request.record.audit.further == _further_after(now, request)


def _rows(run: RunFolder, now: Timeline, request: Request | None) -> list[Row]:
    """Each model's seconds are those of its own stage, although its scores are after further training."""
    trained = {"seconds": run.origin.result().seconds}
    if request is None:
        origin = run.origin.latest_model().result().model_copy(update=trained)
        return [_row("origin", "origin", [origin], origin.evaluation, ())]
    origin = now.before(request.leaving).scores_before(request).model_copy(update=trained)
    candidate = (
        request.checkpoint.latest_model()
        .result()
        .model_copy(update={"seconds": request.checkpoint.result().seconds})
    )
    retrains = [checkpoint.result() for checkpoint in references(run, now, request)]
    # Every row is measured on the same sites: those that scored every one of the models.
    sites = [s for s in candidate.evaluation if all(s in each.evaluation for each in (origin, *retrains))]
    rows = [
        _row("origin", "origin", [origin], sites, request.leaving),
        _row(request.method, "candidate", [candidate], sites, request.leaving),
    ]
    if (audit := request.record.audit) and _is_audited_as_it_is(now, request):
        rows[1] = rows[1].model_copy(update={"verdict": audit.verdict})
    if retrains:
        rows.insert(1, _row("retrain", "reference", retrains, sites, request.leaving))
        if (baseline := rows[1].error_forget) is not None:
            rows = [row.model_copy(update={"deviation": (row.error_forget or 0) - baseline}) for row in rows]
    return rows


def _row(
    model: str, role: Role, results: Sequence[Result], sites: Collection[str], forgotten: Collection[str]
) -> Row:
    """The mean over `results`."""
    each = [paper_metrics(result.evaluation, sites, forgotten) for result in results]
    means = {name: fmean(m[name] for m in each) for name in each[0] if all(name in m for m in each)}
    return Row.model_validate(
        {"model": model, "role": role, "seconds": fmean(result.seconds for result in results), **means}
    )
