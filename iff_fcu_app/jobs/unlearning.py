"""Runs a request at the server: it opens the record, applies the method, and promotes the new model."""

from collections import Counter
from collections.abc import Mapping, Sequence

from iff_fcu_app.audit import basis
from iff_fcu_app.audit.utility import collapse
from iff_fcu_app.core import events, registry
from iff_fcu_app.core.config import Settings, short_name
from iff_fcu_app.core.errors import JobError, abridged
from iff_fcu_app.core.sites import ForgetSetQuery, SiteRecord
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Progress, Result
from iff_fcu_app.core.store.request import ForgetSetRecord, Request, RequestRecord, join_names, now
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.jobs.apply_method import apply_method, complete_scores
from iff_fcu_app.jobs.planning.auto_method import choose_method
from iff_fcu_app.jobs.planning.forget_set import (
    Selection,
    check_counts_hold,
    describe,
    fingerprint,
    name_of_classes,
)
from strategies.scoring import score_model
from strategies.transport.federation import Federation


def run_request(
    federation: Federation,
    settings: Settings,
    run: RunFolder,
    selection: Selection,
    changed: tuple[str, ...],
) -> bool:
    """Run or resume a request, and make its model the current one.

    Args:
        federation: The sites.
        settings: The request's settings.
        run: The run folder.
        selection: The parts and classes that the request names.
        changed: The names of the sites whose changed data has been accepted.

    Returns:
        True once the request is served. False if all the images that `selection` names have been removed
        before, in which case nothing is recorded.

    Raises:
        JobError: The model has collapsed and `unlearn.insist` is off, or the method has failed.
    """
    if selection.classes:
        check_counts_hold(changed)
    parts = _find_forget_sets(federation, [query.at(changed) for query in selection.queries])
    if selection.queries and not parts:
        return False
    timeline = run.timeline(settings.leaving)  # up to this request
    _warn_of_sites(federation, settings, changed)
    before = timeline.latest_model()
    applied, choice = choose_method(settings, run, federation.sites)
    record = _new_record(federation, settings, applied, choice, run, timeline, parts, changed)
    if selection.classes:
        record = record.model_copy(
            update={"site": name_of_classes(selection.classes), "classes": selection.classes}
        )
    request = run.open_request(record)
    if parts:
        _prepare_parts(federation, settings, request, before)
    else:
        complete_scores(federation, settings, before, timeline.remaining())
    scores_before = timeline.scores_before(request)
    apply_method(federation, applied, run, before, request.checkpoint, scores_before, is_request=True)
    _promote_unless_collapsed(run, request, scores_before, record.remaining, settings.unlearn.insist)
    run.drop_old_sums()
    return True


def _warn_of_sites(federation: Federation, settings: Settings, changed: tuple[str, ...]) -> None:
    """Tell the user of leaving sites that do not take part, and of sites whose data has `changed`."""
    if absent := [site for site in settings.leaving if site not in federation.sites]:
        events.note(
            f"Going on without {join_names(absent)}, whose images are not all there, or who is silent."
        )
    if changed:
        events.note(f"Warning: going on with changed data at {abridged(changed)}. The request records that.")


def _new_record(
    federation: Federation,
    settings: Settings,
    applied: Settings,
    choice: str | None,
    run: RunFolder,
    timeline: Timeline,
    parts: Sequence[ForgetSetRecord],
    changed: tuple[str, ...],
) -> RequestRecord:
    """Return the record of a new attempt. `applied` and `choice` are what `choose_method` has returned."""
    leaving = settings.leaving
    attempts = [request.record for request in run.requests() if request.leaving == leaving]
    earlier_reference = attempts[-1].reference if attempts else ""
    remaining = {name: site.digest for name, site in federation.sites.items() if name not in leaving}
    method = registry.find("method", applied.unlearn.method)
    record = RequestRecord(
        site=join_names(leaving),
        method=short_name(applied.unlearn.method),
        choice=choice,
        code=registry.code_digest("method", settings.unlearn.method),
        planned_rounds=sum(phase.rounds for phase in method.planned_phases(applied, timeline.further())),
        replaces_weights=method.replaces_weights,
        reference=settings.unlearn.reference or earlier_reference,
        received=attempts[0].received if attempts else now(),
        model_before=timeline.latest_model().digest(),
        remaining=remaining,
        copies=_holders_of_copies(leaving, timeline.trained_on() | federation.sites, remaining),
        changed=changed,
        part=parts[0] if parts else None,
        further_parts=tuple(parts[1:]),
        settings=settings,
    )
    return record.model_copy(update={"basis": basis.of_request(record, timeline).basis})


def _prepare_parts(
    federation: Federation, settings: Settings, request: Request, before: CheckpointFolder
) -> None:
    """Score the model from `before` with each part as a site of its own.

    If what leaves has no training images, that model is also saved as the request's, so that no method runs.
    """
    if not request.rescored.finished:
        request.rescored.save_result(score_model(federation, before.model(), Progress()))
    if not request.record.has_training_images:
        if settings.model.checkpoint:
            events.note(
                "Warning: these images are all held out, so the weights stay as they are. But Origin was "
                "trained elsewhere, perhaps on these very images."
            )
        else:
            events.note("The model was not trained on any of these images, so its weights stay as they are.")
        if not request.checkpoint.finished:
            request.checkpoint.sums.go_on_from(before.sums, request.record.remaining)
            request.checkpoint.sums.close(rounds=0)
        request.checkpoint.finish(before.model(), request.rescored.result())


def _promote_unless_collapsed(
    run: RunFolder, request: Request, scores_before: Result, remaining: Mapping[str, str], insist: bool
) -> None:
    """Record the request's outcome and promote its model, or withhold a collapsed model and raise."""
    collapse_reason = collapse(scores_before.evaluation, request.checkpoint.result().evaluation, remaining)
    outcome = {"model_after": request.checkpoint.digest(), "collapse": collapse_reason}
    if collapse_reason and not insist:
        request.update_record(**outcome)
        remedy = (
            "Repeat the request with another method, more recover.rounds or a gentler setting, such as a "
            "lower unlearn.learning-rate if that is fixed."
        )
        if request.record.settings.model.freeze:
            remedy = "It is the model that the remaining data gives, so no method does better."
        raise JobError(
            f"The unlearned model has collapsed, so the current model stays as it was. {collapse_reason} "
            f"{remedy} To take this model all the same, add --insist."
        )
    # In this order, a request never counts as served while the old model is still the current one.
    run.promote_model(request.checkpoint.model())
    request.update_record(**outcome, served=now())


def _find_forget_sets(federation: Federation, queries: Sequence[ForgetSetQuery]) -> list[ForgetSetRecord]:
    """Have the sites split off the images that `queries` name, except for those that were removed before."""
    by_name = {query.name: query for query in queries}
    records = []
    for part in federation.split_off_forget_sets(queries) if queries else ():
        removed = federation.sites[part.name]
        events.note(
            f"{part.name} has {removed.size:,} of the site's images, {removed.train_size:,} in training."
        )
        record = ForgetSetRecord(
            selection=fingerprint(by_name[part.name]),
            described=describe(by_name[part.name]),
            part=part,
            removed=removed.redacted(),
            rest=federation.sites[part.site].redacted(),
        )
        records.append(record)
    return records


def _holders_of_copies(
    leaving: tuple[str, ...], sites: Mapping[str, SiteRecord], remaining: Mapping[str, str]
) -> tuple[str, ...]:
    """Return the remaining sites that hold copies of the leaving sites' images, and warn of them."""
    copies: Counter[str] = Counter()
    for site in leaving:
        copies += Counter(sites[site].copies)
    if holders := {site: count for site, count in copies.items() if site in remaining}:
        listing = abridged([f"{count:,} at {site}" for site, count in holders.items()])
        events.note(
            f"Warning: copies of {join_names(leaving)}'s images remain at other sites ({listing}), where the "
            "model can go on learning from them. `iff-fcu inspect` lists them."
        )
    return tuple(holders)
