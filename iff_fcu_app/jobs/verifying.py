"""Checks a run folder against its chain and, with a frozen backbone, solves its head again."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel

from iff_fcu_app.audit import basis
from iff_fcu_app.core.errors import IffFcuError, JobError, abridged
from iff_fcu_app.core.frozen import BIAS, HEAD, frozen_digest, sums_source
from iff_fcu_app.core.store import signing
from iff_fcu_app.core.store.chain import MODEL
from iff_fcu_app.core.store.files import RESTORE, file_digest
from iff_fcu_app.core.store.ridge_sums import HeadRecord
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.core.store.upgrade import check_format_1
from iff_fcu_app.core.weights import Weights

# Another CPU rounds the solve otherwise. This share of the largest weight allows for that, and for no more.
ROUNDING = 2**-22
NO_CHAIN = (
    "The run is of format 1 and has no chain, so only the models' hashes in its requests were checked. "
    "Nothing proves that its records are unchanged. `iff-fcu upgrade` begins a chain."
)


class Verification(BaseModel, frozen=True):
    """The result of checking a run folder or a certificate. It is true only if all checks have passed.

    Attributes:
        run: The run folder, or the certificate's file.
        verified: Whether every record and model is as the chain has it. With a frozen backbone, the current
            model must also be the one that the remaining sites' sums give, and every request must be exact.
        failure: Why that is not so, or None.
        links: The number of links in the chain.
        last_link: The SHA-256 of the last link, which stands for the whole record.
        keys: The fingerprints of the keys that have signed, in the order of their first use.
        limits: What this check cannot prove, as sentences.
        identical: Whether the solved head equals the current one bit for bit. On another CPU they may differ
            by rounding.
        model: The SHA-256 of the confirmed model.safetensors.
        sums: The SHA-256 of each remaining site's sums, once they are confirmed.
        removed: The sites and parts that have been removed.
        removed_sums: The files that still hold the sums of removed data. `purge` deletes them.
    """

    run: Path
    verified: bool = False
    failure: str | None = None
    links: int = 0
    last_link: str | None = None
    keys: list[str] = []
    limits: list[str] = []
    identical: bool = False
    model: str | None = None
    sums: dict[str, str] = {}
    removed: list[str] = []
    removed_sums: list[Path] = []

    def __bool__(self) -> bool:
        return self.verified


def verify(run: RunFolder, key: str | None = None) -> Verification:
    """Check the chain of `run`, every record and model on it, and any solved head.

    Args:
        run: The run folder.
        key: The public key, in hex, that must have signed every link.

    Raises:
        InputError: The folder is no run folder, it has no model yet, or a job is working in it.
    """
    if not run.chain.folder.is_dir():
        run.manifest()  # raises if this is no run folder
    if run.busy():
        raise run.busy_error()
    try:
        result = _of_chain(run, key)
    except IffFcuError as error:
        return Verification(run=run.path, failure=str(error).strip())
    run.check_has_model()
    try:
        if run.manifest().settings.model.freeze:
            result = result.model_copy(update=_of_solved_head(run))
        elif mismatch := run.mismatch():
            raise JobError(mismatch)
    except IffFcuError as error:
        return Verification(run=run.path, failure=str(error).strip())
    removed = list(run.timeline().removed())
    return result.model_copy(
        update={"verified": True, "model": file_digest(run.model_file), "removed": removed}
    )


def _of_chain(run: RunFolder, key: str | None) -> Verification:
    """Return what the chain of `run` shows, or raise an error that names the broken link."""
    if not ((run.chain.folder.is_dir() and run.chain.begun) or run.manifest().run_id):
        if key:
            raise JobError("The run has no chain, so no key has signed anything in it.")
        check_format_1(run)
        return Verification(run=run.path, limits=[NO_CHAIN])
    links = run.chain.check()
    for link in links:
        if key and link.key != key:
            raise JobError(
                f"Link {link.number} ({link.event}) was signed by another key: "
                f"{signing.key_fingerprint(link.key)}."
            )
    timeline = run.timeline()
    run.pictures.read(timeline.assignments().pictures.values())
    limits = []
    if timeline.manifest.upgraded:
        limits.append(
            f"The chain began on {timeline.manifest.upgraded:%Y-%m-%d}, when the run was upgraded. Nothing "
            "proves that its records and models had not been changed before."
        )
    if not key and {link.key for link in links} != {signing.own_public_key()}:
        limits.append("Not every link is signed by this user's key. To insist on a key, give it with --key.")
    missing = run.chain.missing_models()
    if str(timeline.latest_model().folder.relative_to(run.path) / MODEL) in missing:
        raise JobError(f"{timeline.latest_model().folder / MODEL} is missing. {RESTORE}")
    if missing:
        limits.append(f"These models have been deleted without a purge: {abridged(missing, 5)}.")
    return Verification(
        run=run.path,
        links=len(links),
        last_link=run.chain.last_digest(),
        keys=[signing.key_fingerprint(each) for each in dict.fromkeys(link.key for link in links)],
        limits=limits,
    )


def _of_solved_head(run: RunFolder) -> dict[str, object]:
    """Return the fields of a verification that tell of the head, or raise an error with the fault."""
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
    return {
        "identical": all(np.array_equal(current[name], head[name]) for name in HEAD),
        "sums": {site: contribution.sums for site, contribution in record.sites.items()},
        "removed_sums": run.removed_ridge_sums(),
    }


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
    head = ridge.solve(sums, penalty, findings=run.task().annotation == "findings")
    return ridge.calibrated(head, temperature)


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
