"""Runs a request at the server: it opens the record, applies the method, and promotes the new model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date

from iff_fcu_app.audit import basis
from iff_fcu_app.core import events, registry
from iff_fcu_app.core.config import Settings, short_name
from iff_fcu_app.core.errors import abridged
from iff_fcu_app.core.sites import Assignments, FoundSet
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Progress
from iff_fcu_app.core.store.files import now
from iff_fcu_app.core.store.request import Filing, ForgetSetRecord, Request, RequestRecord, join_names
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.jobs.apply_method import apply_method, complete_scores
from iff_fcu_app.jobs.assigning import (
    Accepted,
    follow,
    holders_of_copies,
    hosts_of_removed,
    leave_out_copies,
    note_left_out,
)
from iff_fcu_app.jobs.planning.auto_method import choose_method
from iff_fcu_app.jobs.planning.data_changes import check_parts_explain
from iff_fcu_app.jobs.planning.forget_set import (
    Selection,
    check_counts_hold,
    covered_set,
    is_news,
    name_of_classes,
    settles,
)
from iff_fcu_app.jobs.planning.plan import DONE_ALREADY
from iff_fcu_app.jobs.planning.queries import describe, fingerprint, start_of
from iff_fcu_app.jobs.promotion import promote_request
from strategies.scoring import score_model
from strategies.transport.federation import Federation


def run_request(
    federation: Federation, settings: Settings, run: RunFolder, selection: Selection, accepted: Accepted
) -> bool:
    """Run or resume a request, and make its model the current one.

    Args:
        federation: The sites.
        settings: The request's settings.
        run: The run folder.
        selection: The parts and classes that the request names.
        accepted: The changed data that the job has taken in.

    Returns:
        True once the request is served. False if its model is held, or if the run has all that the request
        says on record already.

    Raises:
        JobError: The model has collapsed and `unlearn.insist` is off, or the method has failed.
    """
    if selection.classes:
        check_counts_hold(accepted.changed)
    timeline = run.timeline(settings.leaving)  # up to this request
    if selection.to_ask:
        follow(federation, timeline.assignments() | accepted.assignments)
    found = _find_forget_sets(federation, selection)
    if selection.queries and not is_news(found, settings, selection, timeline):
        events.note(DONE_ALREADY)
        return False
    record = _what_leaves(federation, settings, run, selection, found, accepted)
    _warn_of_sites(federation, record)
    applied, choice = choose_method(settings, run, [*federation.sites, *record.untrained])
    request = run.open_request(_with_method(record, applied, choice, timeline))
    before = timeline.latest_model()
    if found or not request.record.has_training_images:
        _prepare_parts(federation, settings, request, before)
    else:
        complete_scores(federation, settings, before, timeline.remaining())
    scores_before = timeline.scores_before(request)
    apply_method(federation, applied, run, before, request.checkpoint, scores_before, request.record)
    return promote_request(run, request, settings.unlearn.insist, settings.unlearn.hold)


def _find_forget_sets(federation: Federation, selection: Selection) -> list[FoundSet]:
    """Have the sites split off the images that `selection` names, and return an answer for each query."""
    answers = federation.split_off_forget_sets(selection.to_ask) if selection.to_ask else []
    check_parts_explain([each.part.site for each in answers], federation.changes)
    by_name = {each.part.name: each for each in answers}
    return [
        by_name.get(query.name) or covered_set(query, len(federation.classes)) for query in selection.queries
    ]


def _what_leaves(
    federation: Federation,
    settings: Settings,
    run: RunFolder,
    selection: Selection,
    found: Sequence[FoundSet],
    accepted: Accepted,
) -> RequestRecord:
    """Have the remaining sites leave out copies of what leaves, and return the record of a new attempt."""
    leaving, timeline = settings.leaving, run.timeline(settings.leaving)
    hosts = {name: name for name in leaving} | {each.part.name: each.part.site for each in found}
    pictures = {each.part.name: run.pictures.write(each.pictures) for each in found}
    own = accepted.assignments | Assignments(pictures=pictures)
    assignments = timeline.assignments() | own
    staying = [name for name in federation.sites if name not in leaving]
    covering = timeline.covering([name for each in found for name in each.covered_by])
    copies = _holders_of_copies(federation, run, assignments, hosts, staying)
    copies += [site for request in covering for site in request.record.copies if site in staying]
    left_out = leave_out_copies(federation, run, assignments, hosts_of_removed(timeline) | hosts)
    note_left_out(federation)

    before = timeline.trained_on()
    known = before | federation.sites
    parts = [
        ForgetSetRecord(
            selection=fingerprint(query),
            described=describe(query),
            part=each.part,
            removed=known.get(query.name, each.record).redacted(),
            rest=known[query.site].redacted(),
            covered_by=each.covered_by,
            look_alikes=len(each.look_alikes),
            unverified=each.unverified,
            discarded=each.discarded,
        )
        for query, each in zip(selection.queries, found, strict=True)
    ]
    attempts = [request.record for request in run.requests() if request.leaving == leaving]
    filings = _filings(selection, found, attempts)
    options = settings.unlearn
    received = [filing.received for filing in filings] or [attempts[-1].received if attempts else now()]
    references = ", ".join(filter(None, (filing.reference for filing in filings)))
    retrain_by = attempts[-1].retrain_by if attempts else None
    if options.retrain_by:
        retrain_by = date.fromisoformat(options.retrain_by)
    # An assignment that begins only now, from changed data, may lack some of the removed pictures.
    on_record = timeline.assignments().pictures
    screened = all(host in on_record for host in hosts.values())
    screened &= all(request.record.screened for request in covering)
    return RequestRecord(
        site=name_of_classes(selection.classes) if selection.classes else join_names(leaving),
        method=short_name(options.method),
        reference=options.reference or references or (attempts[-1].reference if attempts else ""),
        received=min(received) if filings else start_of(options.received) or received[0],
        retrain_by=retrain_by,
        model_before=timeline.latest_model().digest(),
        remaining={name: known[name].digest for name in staying},
        copies=tuple(dict.fromkeys(copies)),
        changed=accepted.changed,
        shrunk=accepted.shrunk,
        sites={name: known[name].redacted() for name in staying if name in (*accepted.changed, *left_out)},
        assignments=own | Assignments(left_out=left_out),
        only_scoring=tuple(site for site in leaving if site in before and not before[site].train_size),
        screened=screened and not any(each.unverified for each in found),
        settles=settles(found, settings, timeline),
        filings=filings,
        part=parts[0] if parts else None,
        further_parts=tuple(parts[1:]),
        classes=selection.classes,
        settings=settings,
    )


def _filings(
    selection: Selection, found: Sequence[FoundSet], attempts: Sequence[RequestRecord]
) -> tuple[Filing, ...]:
    """Return the single requests of `selection`, with what the sites have `found` for each."""
    filings = []
    for number, filing in enumerate(selection.filings):
        shares = [each.shares[number] for each in found]
        received = [filing.received, *(attempt.filings[number].received for attempt in attempts[-1:])]
        totals = {
            "images": sum(share.images for share in shares),
            "trained": sum(share.trained for share in shares),
            "covered_by": tuple(name for share in shares for name in share.covered_by),
        }
        filings.append(filing.model_copy(update=totals | {"received": min(received)}))
    return tuple(filings)


def _with_method(
    record: RequestRecord, applied: Settings, choice: str | None, before: Timeline
) -> RequestRecord:
    """Return `record` with its method and its basis. `applied` and `choice` come from `choose_method`."""
    method = registry.find("method", applied.unlearn.method)
    traits = {
        "method": short_name(applied.unlearn.method),
        "choice": choice,
        "code": registry.code_digest("method", record.settings.unlearn.method),
        "planned_rounds": sum(phase.rounds for phase in method.planned_phases(applied, before.further())),
        "replaces_weights": method.replaces_weights,
    }
    record = record.model_copy(update=traits)
    return record.model_copy(update={"basis": basis.of_request(record, before).basis})


def _warn_of_sites(federation: Federation, record: RequestRecord) -> None:
    """Tell the user what the parts hold, what does not take part, and whose data has changed."""
    for each in record.parts:
        name, removed = each.part.name, each.removed
        if removed.size:
            events.note(
                f"{name} has {removed.size:,} of the site's images, {removed.train_size:,} in training."
            )
        if each.covered_by:
            events.note(f"Images that {name} names have left before, with {abridged(each.covered_by)}.")
        if each.look_alikes:
            events.note(
                f"Warning: {each.part.site} also has patients whose IDs look like the named ones "
                f"({each.look_alikes:,}), and they stay. If they are the same people, name them too. "
                "`iff-fcu inspect` lists such IDs."
            )
        if each.unverified:
            events.note(
                f"Warning: {each.part.site} cannot confirm that it had the patient, because its data changed "
                "before it had an assignment. The request goes on as if the model had been trained on them."
            )
    empty = [each.part.name for each in record.parts if not each.removed.size]
    if absent := [name for name in record.settings.leaving if name not in (*federation.sites, *empty)]:
        events.note(
            f"Going on without {join_names(absent)}, whose images are not all there, or who is silent."
        )
    if record.changed:
        events.note(
            f"Warning: going on with changed data at {abridged(record.changed)}. The request records that."
        )


def _prepare_parts(
    federation: Federation, settings: Settings, request: Request, before: CheckpointFolder
) -> None:
    """Score the model from `before` with each part as a site of its own.

    If what leaves has no training images, that model is also saved as the request's, so that no method runs.
    """
    if not request.rescored.finished:
        request.rescored.save_result(score_model(federation, before.model(), Progress()))
    if not (request.record.has_training_images or request.checkpoint.finished):
        if request.record.covered_by:
            events.note("The request names no further training image, so the weights stay as they are.")
        elif settings.model.checkpoint:
            events.note(
                "Warning: these images are all held out, so the weights stay as they are. But Origin was "
                "trained elsewhere, perhaps on these very images."
            )
        else:
            events.note("The model was not trained on any of these images, so its weights stay as they are.")
        request.checkpoint.sums.go_on_from(before.sums, request.record.remaining)
        request.checkpoint.sums.close(rounds=0)
        request.checkpoint.finish(before.model(), request.rescored.result())


def _holders_of_copies(
    federation: Federation,
    run: RunFolder,
    assignments: Assignments,
    hosts: Mapping[str, str],
    staying: list[str],
) -> list[str]:
    """Return the `staying` sites that have used copies of what leaves, and warn of them."""
    known = run.timeline(list(hosts)).trained_on() | federation.sites
    copies = Counter(holders_of_copies(run, assignments, hosts, staying))
    for name in hosts.keys() & known.keys():  # which is all that a run of format 1 may know
        copies |= Counter({site: count for site, count in known[name].copies.items() if site in staying})
    if copies:
        listing = abridged([f"{count:,} at {site}" for site, count in copies.items()])
        events.note(
            f"Warning: other sites have copies of {join_names(list(hosts))}'s images ({listing}). They may "
            "have other images of the same patients too, so the removal does not count as exact."
        )
    return list(copies)
