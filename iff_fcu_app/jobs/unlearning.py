"""Serves a request at the server: its record, its model, and the swap of the current one."""

from collections import Counter
from collections.abc import Mapping

from iff_fcu_app.audit.utility import collapse
from iff_fcu_app.core import events, registry
from iff_fcu_app.core.config import Settings, short_name
from iff_fcu_app.core.errors import JobError, abridged
from iff_fcu_app.core.sites import ForgetSetQuery, SiteRecord
from iff_fcu_app.core.store.checkpoint_folder import Progress
from iff_fcu_app.core.store.request import ForgetSetRecord, RequestRecord, join_names, now
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.apply_method import apply_method, complete_scores
from iff_fcu_app.jobs.planning.auto_method import choose_method
from iff_fcu_app.jobs.planning.forget_set import describe, fingerprint
from strategies.fedavg import score_model
from strategies.transport.federation import Federation


def run_request(
    federation: Federation,
    settings: Settings,
    run: RunFolder,
    query: ForgetSetQuery | None,
    changed: tuple[str, ...],
) -> bool:
    """False if all that it names has been removed before."""
    part = _find_forget_set(federation, query.at(changed)) if query else None
    if query and not part:
        return False
    leaving, options, past = settings.leaving, settings.unlearn, run.timeline(settings.leaving)
    if absent := [site for site in leaving if site not in federation.sites]:
        events.note(
            f"Going on without {join_names(absent)}, whose images are not all there, or who is silent."
        )
    if changed:
        events.note(f"Warning: going on with changed data at {abridged(changed)}. The request records that.")
    before, attempts = past.latest_model(), [r.record for r in run.requests() if r.leaving == leaving]
    remaining = {name: record.digest for name, record in federation.sites.items() if name not in leaving}
    applied, reason = choose_method(settings, run, federation.sites)
    method = registry.find("method", applied.unlearn.method)
    request = run.open_request(
        RequestRecord(
            site=join_names(leaving),
            method=short_name(applied.unlearn.method),
            choice=reason,
            code=registry.code_digest("method", options.method),
            planned_rounds=sum(phase.rounds for phase in method.planned_phases(applied, past.further())),
            replaces_weights=method.replaces_weights,
            reference=options.reference or (attempts[-1].reference if attempts else ""),
            received=attempts[0].received if attempts else now(),
            model_before=before.digest(),
            remaining=remaining,
            copies=_holders_of_copies(leaving, past.trained_on() | federation.sites, remaining),
            changed=changed,
            part=part,
            settings=settings,
        )
    )
    if part and not request.rescored.finished:
        request.rescored.save_result(score_model(federation, settings, before.model(), Progress()))
    if part and not part.removed.train_size:
        events.note("The model was not trained on any of these images, so its weights stay as they are.")
        request.checkpoint.finish(before.model(), request.rescored.result())
    if not part:
        complete_scores(federation, settings, before, past.remaining())
    scores = past.scores_before(request)
    apply_method(federation, applied, run, before, request.checkpoint, scores)

    fall = collapse(scores.evaluation, request.checkpoint.result().evaluation, remaining)
    outcome = {"model_after": request.checkpoint.digest(), "collapse": fall}
    if fall and not options.insist:
        request.update_record(**outcome)
        raise JobError(
            f"The unlearned model has collapsed, so the current model stays as it was. {fall} Repeat the "
            "request with another method, more recover.rounds or a gentler setting, such as a lower "
            "unlearn.drift, or a lower unlearn.learning-rate if that is fixed. "
            "To take this model all the same, add --insist."
        )
    # In this order, a request never counts as served while the old model is still the current one.
    run.promote_model(request.checkpoint.model())
    request.update_record(**outcome, served=now())
    return True


def _find_forget_set(federation: Federation, query: ForgetSetQuery) -> ForgetSetRecord | None:
    if not (part := federation.split_off_forget_set(query)):
        return None
    removed = federation.sites[part.name]
    events.note(f"{part.name} has {removed.size:,} of the site's images, {removed.train_size:,} in training.")
    return ForgetSetRecord(
        selection=fingerprint(query),
        described=describe(query),
        part=part,
        removed=removed.redacted(),
        rest=federation.sites[part.site].redacted(),
    )


def _holders_of_copies(
    leaving: tuple[str, ...], sites: Mapping[str, SiteRecord], remaining: Mapping[str, str]
) -> tuple[str, ...]:
    copies = sum((Counter(sites[site].copies) for site in leaving), Counter[str]())
    if holders := {site: count for site, count in copies.items() if site in remaining}:
        listing = abridged([f"{count:,} at {site}" for site, count in holders.items()])
        events.note(
            f"Warning: copies of {join_names(leaving)}'s images remain at other sites ({listing}), where the "
            "model can go on learning from them. `iff-fcu inspect` lists them."
        )
    return tuple(holders)
