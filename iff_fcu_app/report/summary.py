"""What a run folder holds, as one value. Its JSON is what `--json` prints."""

from collections.abc import Collection, Sequence
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

from iff_fcu_app.core.evidence import Audit, Verdict
from iff_fcu_app.core.files import size_of
from iff_fcu_app.core.metrics import paper_metrics
from iff_fcu_app.core.request import RECORD, Request
from iff_fcu_app.core.stage import Result, Stage
from iff_fcu_app.core.store import RunFolder

Role = Literal["origin", "reference", "candidate"]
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


class StageStatus(BaseModel, frozen=True):
    finished: bool
    rounds_done: int
    rounds: int


class RequestStatus(StageStatus, frozen=True):
    site: str
    method: str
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


class Leftover(BaseModel, frozen=True):
    """Something on disk that still holds a removed site."""

    path: Path
    kind: Literal["model", "cache", "checkpoint"]  # a checkpoint is the user's file, and never deleted
    bytes: int


class Summary(BaseModel, frozen=True):
    run: Path
    busy: bool  # a job is working in the folder
    training: StageStatus
    sites: list[SiteStatus]
    requests: list[RequestStatus]
    forgotten: str | None  # the site whose removal `rows` describe
    rows: list[Row]
    audit: Audit | None
    warning: str | None  # if model.safetensors is not the model on record
    history_bytes: int  # of what training has kept of the sites' updates
    leftovers: list[Leftover] = []  # api adds them: the server knows nothing of the sites' caches
    report: Path | None


def summarise(run: RunFolder, site: str | None = None) -> Summary:
    """The rows describe the removal of `site`, or else the latest one."""
    manifest, requests = run.manifest(), run.requests()
    served = {request.site: request for request in run.served()}
    standing = {request.stage.folder for request in served.values()}
    shown = served.get(site or "") or next(reversed(served.values()), None)
    return Summary(
        run=run.path,
        busy=run.busy(),
        training=_stage_status(run.origin, manifest.settings.origin_rounds),
        sites=[
            SiteStatus(
                name=name,
                removed=name in served,
                skipped=len(record.skipped),
                **{k: sum(v) for k, v in record.counts.items()},
            )
            for name, record in manifest.sites.items()
        ],
        requests=[_request_status(run, request, request.stage.folder in standing) for request in requests],
        forgotten=shown.site if shown else None,
        rows=_rows(run, shown) if run.origin.finished or requests else [],
        audit=shown.record.audit if shown else None,
        warning=run.mismatch(),
        history_bytes=size_of(run.history.folder),
        report=run.report if run.report.exists() else None,
    )


def _stage_status(stage: Stage, rounds: int) -> StageStatus:
    progress = stage.progress()
    return StageStatus(finished=stage.finished, rounds_done=progress.rounds if progress else 0, rounds=rounds)


def _request_status(run: RunFolder, request: Request, stands: bool) -> RequestStatus:
    record, settings = request.record, request.record.settings
    rounds = settings.train.rounds if request.method == "retrain" else settings.recover.rounds
    unserved: RequestState = "open" if request.open else "withheld"
    return RequestStatus(
        finished=record.served is not None,
        rounds_done=_stage_status(request.stage, rounds).rounds_done,
        rounds=rounds,
        site=request.site,
        method=request.method,
        reference=record.reference,
        state="served" if stands else "replaced" if record.served else unserved,
        received=record.received,
        collapse=record.collapse,
        verdict=record.audit.verdict if record.audit else None,
        purged=record.purged is not None,
        record=request.stage.folder / RECORD,
        retrains=len(references(run, request)),
        copies=list(record.copies),
        changed=list(record.changed),
    )


def references(run: RunFolder, request: Request) -> list[Stage]:
    audit = request.record.audit
    return run.retrains(request.record.remaining).finished()[: audit.retrains if audit else None]


def _rows(run: RunFolder, request: Request | None) -> list[Row]:
    origin = run.origin.result()
    if request is None:
        return [_row("origin", "origin", [origin], origin.evaluation, "")]
    candidate, retrains = request.stage.result(), [stage.result() for stage in references(run, request)]
    # Every row is measured on the same sites: those that scored every one of the models.
    sites = [site for site in candidate.evaluation if all(site in each.evaluation for each in retrains)]
    rows = [
        _row("origin", "origin", [origin], sites, request.site),
        _row(request.method, "candidate", [candidate], sites, request.site),
    ]
    if audit := request.record.audit:
        rows[1] = rows[1].model_copy(update={"verdict": audit.verdict})
    if retrains:
        rows.insert(1, _row("retrain", "reference", retrains, sites, request.site))
        if (baseline := rows[1].error_forget) is not None:
            rows = [row.model_copy(update={"deviation": (row.error_forget or 0) - baseline}) for row in rows]
    return rows


def _row(model: str, role: Role, results: Sequence[Result], sites: Collection[str], forgotten: str) -> Row:
    """The mean over `results`."""
    each = [paper_metrics(result.evaluation, sites, forgotten) for result in results]
    means = {name: fmean(m[name] for m in each) for name in each[0] if all(name in m for m in each)}
    return Row.model_validate(
        {"model": model, "role": role, "seconds": fmean(result.seconds for result in results), **means}
    )
