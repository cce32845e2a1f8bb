"""What a run folder holds, as one value. Its JSON is what `--json` prints."""

from collections.abc import Collection, Sequence
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

from iff_fcu_app.core.metrics import paper_metrics
from iff_fcu_app.core.stage import Result, Stage
from iff_fcu_app.core.store import Request, RunFolder

Role = Literal["origin", "reference", "candidate"]


class Row(BaseModel, frozen=True):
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
    seconds: float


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
    received: datetime
    retrains: int  # finished reference retrains
    copies: dict[str, int]  # how many of the site's images each remaining site also held
    changed: list[str]  # the sites whose data was no longer that of the training


class Summary(BaseModel, frozen=True):
    run: Path
    busy: bool  # a job is working in the folder
    training: StageStatus
    sites: list[SiteStatus]
    requests: list[RequestStatus]
    forgotten: str | None  # the site whose removal `rows` describe
    rows: list[Row]


def summarise(run: RunFolder, site: str | None = None) -> Summary:
    """The rows describe the removal of `site`, or else the latest one."""
    manifest, requests = run.manifest(), run.requests()
    served = {request.site: request for request in requests if request.stage.finished}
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
        requests=[_request_status(request) for request in requests],
        forgotten=shown.site if shown else None,
        rows=_rows(run.origin.result(), shown) if run.origin.finished or requests else [],
    )


def _stage_status(stage: Stage, rounds: int) -> StageStatus:
    progress = stage.progress()
    return StageStatus(finished=stage.finished, rounds_done=progress.rounds if progress else 0, rounds=rounds)


def _request_status(request: Request) -> RequestStatus:
    settings = request.record.settings
    rounds = settings.train.rounds if request.method == "retrain" else settings.recover.rounds
    return RequestStatus(
        **_stage_status(request.stage, rounds).model_dump(),
        site=request.site,
        method=request.method,
        received=request.record.received,
        retrains=len(request.finished_retrains()),
        copies=request.record.copies,
        changed=list(request.record.changed),
    )


def _rows(origin: Result, request: Request | None) -> list[Row]:
    if request is None:
        return [_row("origin", "origin", [origin], origin.evaluation, ())]
    candidate = request.stage.result()
    # Every row is measured on the same sites: those that were there when the request came.
    scope = candidate.evaluation, [request.site]
    rows = [
        _row("origin", "origin", [origin], *scope),
        _row(request.method, "candidate", [candidate], *scope),
    ]
    if retrains := [stage.result() for stage in request.finished_retrains()]:
        reference = _row("retrain", "reference", retrains, *scope)
        rows.insert(1, reference)
        baseline = reference.error_forget or 0
        rows = [row.model_copy(update={"deviation": (row.error_forget or 0) - baseline}) for row in rows]
    return rows


def _row(
    model: str, role: Role, results: Sequence[Result], sites: Collection[str], forgotten: Collection[str]
) -> Row:
    """The mean over `results`."""
    each = [paper_metrics({site: result.evaluation[site] for site in sites}, forgotten) for result in results]
    means = {name: fmean(metrics[name] for metrics in each) for name in each[0]}
    return Row(model=model, role=role, seconds=fmean(result.seconds for result in results), **means)
