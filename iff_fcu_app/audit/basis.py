"""Decides from a run's records whether a removal is exact or approximate.

A removal is exact if the records prove that no removed image has reached the weights. No measurement can show
that, so every doubt in the records makes the removal approximate.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from iff_fcu_app.core import registry
from iff_fcu_app.core.errors import abridged
from iff_fcu_app.core.sites import SiteRecord
from iff_fcu_app.core.store.audit_record import Basis
from iff_fcu_app.core.store.checkpoint_folder import Addition
from iff_fcu_app.core.store.manifest import Manifest
from iff_fcu_app.core.store.request import Request, RequestRecord
from iff_fcu_app.core.store.timeline import Timeline

RETRAINED = "The model was trained anew from its initial weights, without the removed images."
SOLVED = "The backbone is frozen, and the head was solved anew from sums over the remaining images alone."
NEVER_TRAINED = "The removed images were all held out, so the model was never trained on them."
DISCARDED = "Only a further training that has been discarded has had the removed images."


@dataclass(frozen=True)
class Proof:
    """What the records prove about a removal.

    Attributes:
        basis: Whether the removal is exact or approximate.
        reason: Why it is exact, or why a removal that looks exact is not. Otherwise it is empty.
    """

    basis: Basis
    reason: str = ""


def of_method(method: str, manifest: Manifest, copies: Collection[str], changed: Collection[str]) -> Proof:
    """Return what it proves that a method has run.

    Args:
        method: The method's name, as a record holds it.
        manifest: What the run was begun with.
        copies: The remaining sites that hold copies of the removed images.
        changed: The sites whose data was no longer that of the training.
    """
    if not registry.recorded_method(method).exact:
        return Proof("approximate")
    return of_exact_method(manifest, copies, changed)


def of_exact_method(manifest: Manifest, copies: Collection[str], changed: Collection[str]) -> Proof:
    """Return what is proven if a method trains from the run's initial weights. The arguments are as above."""
    if manifest.settings.model.downgraded:
        return _unproven("the training began from imported weights, whose past is unknown")
    if manifest.settings.model.freeze:
        return _doubt_about_data(copies, changed) or Proof("exact", SOLVED)
    return of_retrains(copies, changed)


def of_retrains(copies: Collection[str], changed: Collection[str]) -> Proof:
    """Return what is proven about models trained from new weights. `copies` and `changed` are as above."""
    return _doubt_about_data(copies, changed) or Proof("exact", RETRAINED)


def of_request(record: RequestRecord, before: Timeline) -> Proof:
    """Return what a request's `record` proves about its own model. `before` is the timeline up to it."""
    if _has_retrained(record):
        own = of_exact_method(before.manifest, remaining_copies(record, before), record.gained)
        # The request also speaks for those of its images that have left before.
        earlier = (
            _after_changes(each, before, [*before.changes_after(each.leaving), record])
            for each in _earlier_removals(record, before)
        )
        return next((proof for proof in chain([own], earlier) if proof.basis != "exact"), own)
    if record.has_training_images:
        return Proof("approximate")
    return of_untrained(record, before, record.covered_by, any(each.removed.size for each in record.parts))


def of_untrained(record: RequestRecord, before: Timeline, covered_by: Sequence[str], held_out: bool) -> Proof:
    """Return what is proven about some images of a request, none of which it has found in training.

    Args:
        record: The request's record.
        before: The timeline up to it.
        covered_by: The sites and parts with which some of those images have left before.
        held_out: Whether there are others.
    """
    proofs = [of_latest_model(earlier, before) for earlier in before.covering(covered_by)]
    if unproven := [proof for proof in proofs if proof.basis != "exact"]:
        return unproven[0]
    if proofs and not held_out and not any(forget_set.discarded for forget_set in record.parts):
        return max(proofs, key=lambda proof: proof.reason != NEVER_TRAINED)
    if before.manifest.checkpoint_digest:
        return _unproven("Origin was trained elsewhere, perhaps on the images that are now held out")
    sites = {forget_set.part.site for forget_set in record.parts}.union(record.only_scoring)
    # What has left can no longer be searched, so any image that it shared with these sites may be one of
    # these.
    gone_with_copies = {
        request.site for request in before.served if sites.intersection(request.record.copies)
    }
    changed = {name for request in before.served for name in request.record.gained}
    doubt = _doubt_about_data({*record.copies, *gone_with_copies}, {*record.gained, *changed})
    trained = [proof for proof in proofs if proof.reason != NEVER_TRAINED]
    if any(forget_set.discarded for forget_set in record.parts):
        trained.append(Proof("exact", DISCARDED))
    return doubt or (trained[0] if trained else Proof("exact", NEVER_TRAINED))


def of_latest_model(request: Request, timeline: Timeline, own: Proof | None = None) -> Proof:
    """Return what the records prove about the removal by `request`, in the latest model of `timeline`.

    A later retraining makes an earlier removal exact. Later training on changed data puts it in doubt again.
    `own` is the proof for the request's own model, if only some of its images matter.
    """
    return _after_changes(request, timeline, timeline.changes_after(request.leaving), own)


def made_exact_by(request: Request, timeline: Timeline) -> Request:
    """Return the first request in whose model the removal by `request` is exact or, failing that, itself."""
    for later in timeline.served_from(request.leaving):
        if of_latest_model(request, timeline.before(later.leaving).then(later)).basis == "exact":
            return later
    return request


def _after_changes(
    request: Request,
    timeline: Timeline,
    changes: Sequence[RequestRecord | Addition],
    own: Proof | None = None,
) -> Proof:
    """Return what `of_latest_model` does, for the model after these `changes` since the request."""
    before = timeline.before(request.leaving)
    proof = own or of_request(request.record, before)
    copies, gained = doubts_of_request(request, before.then(request))
    for change in changes:
        if isinstance(change, Addition):
            if not request.record.screened:  # no later retraining mends that, since it has those images too
                return _unproven("images have been added since, which could not be compared with the removed")
            continue
        # What a site has gained stays in its data, so only that site's removal ends the doubt.
        copies, gained = copies & change.remaining.keys(), gained & change.remaining.keys()
        gained.update(change.gained)
        if _has_retrained(change) and proof.reason != NEVER_TRAINED:
            proof = of_exact_method(timeline.manifest, copies, gained)
        if proof.basis == "exact":
            proof = _doubt_about_data((), change.gained) or proof
    return proof


def needs_retraining(request: Request, timeline: Timeline) -> bool:
    """Return whether the removal by `request` is approximate, and no exact method has run for it or since."""
    has_retrained = any(_has_retrained(later.record) for later in timeline.served_from(request.leaving))
    return not has_retrained and of_latest_model(request, timeline).basis != "exact"


def of_references(request: Request, timeline: Timeline) -> Proof:
    """Return what is proven about the retrains that `request` is compared with at the end of `timeline`."""
    return of_retrains(*doubts_of_request(request, timeline))


def doubts_of_request(request: Request, timeline: Timeline) -> tuple[set[str], set[str]]:
    """Return the `copies` and `changed` of `of_method`, if `request` were retrained for after `timeline`."""
    related = [*_earlier_removals(request.record, timeline.before(request.leaving)), request]
    copies = {
        site for each in related for site in remaining_copies(each.record, timeline.before(each.leaving))
    }
    gained = {site for later in timeline.served_from(related[0].leaving) for site in later.record.gained}
    remaining = timeline.remaining().keys()
    return copies & remaining, gained & remaining


def doubts_of_trial(
    leaving: Mapping[str, SiteRecord], remaining: Collection[str], timeline: Timeline
) -> tuple[set[str], set[str]]:
    """Return the `copies` and `changed` of `of_method` for a trial.

    Args:
        leaving: The records of the sites and parts that the trial removes, by name.
        remaining: The sites that stay.
        timeline: The timeline of the run that the trial's data belongs to.
    """
    holders = _holders_of_parts(leaving, timeline)
    for name, record in leaving.items():
        holders.update(record.copies, timeline.manifest.sites.get(name, record).copies)
    changed = {name for request in timeline.served for name in request.record.gained}
    return holders.intersection(remaining), changed


def remaining_copies(record: RequestRecord, before: Timeline) -> set[str]:
    """Return the sites that hold copies of what `record` removes, or of its sites' parts from `before`."""
    return {*record.copies, *(record.remaining.keys() & _holders_of_parts(record.settings.leaving, before))}


def _earlier_removals(record: RequestRecord, before: Timeline) -> list[Request]:
    """Return the requests in `before` that removed some of what `record` names, such as a site's part."""
    parts = [each.part for request in before.served for each in request.record.parts]
    of_its_sites = [part.name for part in parts if part.site in record.settings.leaving]
    return before.covering([*record.covered_by, *of_its_sites])


def _holders_of_parts(sites: Collection[str], timeline: Timeline) -> set[str]:
    """Return the sites that held copies of any part that has left one of `sites` in `timeline`."""
    holders: set[str] = set()
    for request in timeline.served:
        if any(forget_set.part.site in sites for forget_set in request.record.parts):
            holders.update(request.record.copies)
    return holders


def _has_retrained(record: RequestRecord) -> bool:
    """Return whether an exact method has run. The method is imported only if the record does not tell."""
    if not record.has_training_images or record.replaces_weights is False:
        return False
    return record.basis == "exact" or bool(registry.recorded_method(record.method).exact)


def _doubt_about_data(copies: Collection[str], changed: Collection[str]) -> Proof | None:
    """Return an approximate basis if removed images may have been trained on under another name."""
    if copies:
        return _unproven(f"copies of the removed images were at {abridged(sorted(copies))}")
    if changed:
        return _unproven(f"the data of {abridged(sorted(changed))} had changed, and may hold removed images")
    return None


def _unproven(why: str) -> Proof:
    return Proof("approximate", f"The removal does not count as exact, because {why}.")
