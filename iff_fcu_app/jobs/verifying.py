"""Checks a run with a frozen backbone by solving its head again. It needs no site and no image."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel

from iff_fcu_app.audit import basis
from iff_fcu_app.core.errors import IffFcuError, InputError, JobError, abridged
from iff_fcu_app.core.frozen import BIAS, HEAD, frozen_digest, sums_source
from iff_fcu_app.core.store.files import file_digest
from iff_fcu_app.core.store.ridge_sums import HeadRecord
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.core.weights import Weights

# Another CPU rounds the solve otherwise. This share of the largest weight allows for that, and for no more.
ROUNDING = 2**-22


class Verification(BaseModel, frozen=True):
    """The result of solving a run's head again. It is true only if the current model is confirmed.

    Attributes:
        run: The run folder.
        verified: Whether the current model is the one that the remaining sites' sums give, and every
            request has been served exactly.
        failure: Why that is not so, or None.
        identical: Whether the two are equal bit for bit. On another CPU they may differ by rounding.
        model: The SHA-256 of the confirmed model.safetensors.
        sums: The SHA-256 of each remaining site's sums, once they are confirmed.
        removed: The sites and parts that have been removed.
        removed_sums: The files that still hold the sums of removed data. `purge` deletes them.
    """

    run: Path
    verified: bool = False
    failure: str | None = None
    identical: bool = False
    model: str | None = None
    sums: dict[str, str] = {}
    removed: list[str] = []
    removed_sums: list[Path] = []

    def __bool__(self) -> bool:
        return self.verified


def verify(run: RunFolder) -> Verification:
    """Solve the head of `run` again from its stored sums, and compare the result with the current model.

    Raises:
        InputError: The run has no frozen backbone or no model yet, or a job is working in it.
    """
    if not run.manifest().settings.model.freeze:
        raise InputError(
            f"{run.path} has no frozen backbone, and so no sums to solve from. `iff-fcu audit` checks it."
        )
    if run.busy():
        raise run.busy_error()
    run.check_has_model()
    try:
        return _confirmed(run)
    except IffFcuError as error:
        return Verification(run=run.path, failure=str(error).strip())


def _confirmed(run: RunFolder) -> Verification:
    """Return the verification of `run`, or raise an error that says which check has failed."""
    timeline = run.timeline()
    record = timeline.latest_model().head_record()
    remaining = timeline.remaining()
    used = {site: contribution.data for site, contribution in record.sites.items()}
    differing = {site for site, _ in used.items() ^ remaining.items()}
    differing |= used.keys() & set(timeline.removed())
    if differing:
        raise JobError(f"The head was not solved from the remaining data of {abridged(sorted(differing))}.")
    if fault := run.changed_backbone():
        raise JobError(fault)

    head = _solved_again(run, record)
    current = run.current_model()
    if frozen_digest(current) != run.spec().frozen_digest:
        raise JobError("The backbone in model.safetensors is not the one that the run began with.")
    if not _equal_up_to_rounding(current, head):
        raise JobError("The head in model.safetensors is not the one that the remaining sites' sums give.")
    if mismatch := run.mismatch():
        raise JobError(mismatch)
    if run.spec().classes != timeline.manifest.classes:
        raise JobError("The classes in model.json are not those that the run began with.")
    _check_requests(run, timeline)
    return Verification(
        run=run.path,
        verified=True,
        identical=all(np.array_equal(current[name], head[name]) for name in HEAD),
        model=file_digest(run.path / "model.safetensors"),
        sums={site: contribution.sums for site, contribution in record.sites.items()},
        removed=list(timeline.removed()),
        removed_sums=run.removed_ridge_sums(),
    )


def _check_requests(run: RunFolder, timeline: Timeline) -> None:
    """Raise a JobError unless every request has been served exactly, so that no pass overstates a removal."""
    for request in run.requests():
        if not timeline.request_for(request.leaving):
            raise JobError(
                f"The request for {request.site} has not been served, so the model still holds it."
            )
    for request in timeline.served:
        proof = basis.of_latest_model(request, timeline)
        if proof.basis != "exact":
            raise JobError(f"The sums give the model, but it may still hold {request.site}. {proof.reason}")


def _solved_again(run: RunFolder, record: HeadRecord) -> Weights:
    """Return the head that the sums in `record` give. Each file is checked against its digest."""
    from iff_fcu_app.ml import ridge  # SciPy, which the other commands are spared

    backbone = run.spec().frozen_digest
    contributions = record.sites.values()
    sums = (run.ridge_sums.read(site.sums, sums_source(site.data, backbone)) for site in contributions)
    penalty = run.manifest().settings.options["ridge"]["penalty"]
    assert isinstance(penalty, int | float)
    temperature = ridge.best_temperature([site.validation for site in contributions])
    return ridge.calibrated(ridge.solve(sums, penalty), temperature)


def _equal_up_to_rounding(current: Weights, head: Weights) -> bool:
    """Return whether the head in `current` is `head`, but for the rounding of another CPU."""
    from iff_fcu_app.ml.ridge import ABSENT

    for name in HEAD:
        if name not in current or current[name].shape != head[name].shape:
            return False
        largest = np.abs(head[name][head[BIAS] != ABSENT]).max()
        if not np.allclose(current[name], head[name], rtol=0, atol=ROUNDING * largest):
            return False
    return True
