"""Checks whether a run can give a method what the method declares in its `needs`."""

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings, short_name
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline


def needs_of(settings: Settings) -> set[str]:
    """Return what the method in `settings` needs of a run."""
    needs: set[str] = registry.find("method", settings.unlearn.method).needs_under(settings)
    return needs


def mixup_source(settings: Settings) -> str | None:
    """Return where the images come from that the method in `settings` mixes in, if it mixes any."""
    source: str | None = registry.find("method", settings.unlearn.method).mixup_source(settings)
    return source


def missing_training(settings: Settings) -> str | None:
    """Return the training Strategy that the method in `settings` needs, if the run has another."""
    for need in sorted(needs_of(settings)):
        training = registry.TRAINING_NEEDS.get(need)
        if training and training != settings.train.strategy:
            return training
    return None


def unmet_need(settings: Settings, run: RunFolder | None, of_part: bool = False) -> str | None:
    """Return why the method cannot run, with a remedy, or None if all its needs are met.

    Args:
        settings: The request's settings, which name the method and the leaving sites.
        run: The run folder, or None if its training is still to come.
        of_part: Whether the request removes only a part of a site.
    """
    needs = needs_of(settings)
    before_request = run.timeline(settings.leaving) if run else None
    # Each step returns None, or the rest of a sentence that starts with the method's name.
    lack = (
        _unmet_task(settings)
        or _unmet_backbone(settings)
        or _unmet_training(settings)
        or _unmet_first_request(needs, settings, before_request)
        or _unmet_sums(needs, settings, run, before_request)
        or _unmet_history(needs, settings, run, before_request)
        or _unmet_trained_weights(needs, run, before_request)
        or _unmet_history_of_parts(needs, settings, before_request, of_part)
        or _unmet_public_data(needs, settings)
        or _unmet_recovery(needs, settings)
    )
    return f"{short_name(settings.unlearn.method)} {lack}" if lack else None


def suits_task(settings: Settings) -> bool:
    """Return whether the method in `settings` declares the run's task. A user's goes by its class."""
    tasks = registry.find("method", settings.unlearn.method).tasks
    return "*" in tasks or settings.data.task.rpartition(":")[2] in tasks


def _unmet_task(settings: Settings) -> str | None:
    """Object if the method is not written for the run's task."""
    if suits_task(settings):
        return None
    tasks = ", ".join(registry.find("method", settings.unlearn.method).tasks) or "no task"
    remedy = ", or add the task to its `tasks`" if ":" in settings.unlearn.method else ""
    return (
        f"is written for {tasks}, but this run's task is {short_name(settings.data.task)}. Choose auto, "
        f"iff-fcu, ledger, finetune or retrain{remedy}."
    )


def suits_backbone(settings: Settings) -> bool:
    """Return whether the method in `settings` suits the run's kind of model, which is frozen or not."""
    if settings.model.freeze:
        return bool(registry.find("method", settings.unlearn.method).suits_frozen_backbone)
    return "frozen-backbone" not in needs_of(settings)


def _unmet_backbone(settings: Settings) -> str | None:
    """Object if the method needs a frozen backbone and the run has none, or the other way round."""
    if suits_backbone(settings):
        return None
    if settings.model.freeze:
        return "trains the network, but this run's backbone is frozen. Choose the method exact."
    return (
        "needs a run with model.freeze=true and train.strategy=ridge. In this run, the method retrain "
        "removes data exactly."
    )


def _unmet_training(settings: Settings) -> str | None:
    """Object if the method needs a model from another training Strategy."""
    if training := missing_training(settings):
        return (
            "needs a model that was trained by its own scheme. Train one with "
            f"--set train.strategy={training}, or use `iff-fcu compare`, which does."
        )
    return None


def _unmet_first_request(needs: set[str], settings: Settings, before_request: Timeline | None) -> str | None:
    """Object if the method can only remove one site from Origin, and the request asks for more."""
    if "first-request" not in needs:
        return None
    if len(settings.leaving) > 1:
        return "can remove one site only. Choose another method."
    if before_request and before_request.latest_model() is not before_request.origin:
        since = "a site has left" if before_request.served else "it has been trained further"
        return f"needs the model as it was trained, but {since} since. Choose another method."
    return None


def why_no_sums(settings: Settings, run: RunFolder | None) -> str | None:
    """Return why no summed updates describe the model that a request starts from, or None if some do."""
    if run is None:
        return _why_no_history(settings, run)
    timeline = run.timeline(settings.leaving)
    before = timeline.latest_model()
    if run.sums_of(before):
        return None
    if before.sums.has_sums:
        return "they do not add up to the weights, because some rounds were not plain averages."
    if reason := _why_no_history(settings, run):
        return reason
    if replacing := [request for request in timeline.served if request.replaces_weights]:
        return f"they belong to earlier weights, and {replacing[-1].method} has replaced them."
    return "they have not been kept up to the current model."


def _unmet_sums(
    needs: set[str], settings: Settings, run: RunFolder | None, before_request: Timeline | None
) -> str | None:
    """Object if the method needs the sites' summed updates, and none describe the model."""
    reason = why_no_sums(settings, run) if "sums" in needs else None
    if not reason:
        return None
    if run and before_request and before_request.served:
        # Format 1 kept no sums after the first training, and let those of Origin stand in for later ones.
        as_released = {"history", "trained-weights"}
        of_part = any(name not in before_request.site_names() for name in settings.leaving)
        if not (
            _unmet_history(as_released, settings, run, before_request)
            or _unmet_trained_weights(as_released, run, before_request)
            or _unmet_history_of_parts(as_released, settings, before_request, of_part)
        ):
            return None
    remedy = "" if "Choose another" in reason else " Choose another method."
    return f"needs the sites' summed updates, but {reason}{remedy}"


def _unmet_history(
    needs: set[str], settings: Settings, run: RunFolder | None, before_request: Timeline | None
) -> str | None:
    """Object if the method needs the history, and that is missing or does not cover all the training."""
    if "history" not in needs:
        return None
    if reason := _why_no_history(settings, run):
        return f"needs the history of the training, but {reason}"
    if before_request and before_request.further():
        return "needs the training's history, which lacks the further rounds. Choose another method."
    return None


def _unmet_trained_weights(
    needs: set[str], run: RunFolder | None, before_request: Timeline | None
) -> str | None:
    """Object if the method needs the weights that the history describes, and the model has others."""
    if "trained-weights" not in needs or not (run and before_request):
        return None
    if replacing := [request for request in before_request.served if request.replaces_weights]:
        fault = f"{replacing[0].method} has replaced them"
    elif run.history.has_sums and not run.sums_of(run.origin):
        fault = "the training's rounds were not plain averages"
    else:
        return None
    return f"needs the weights that the history describes, but {fault}. Choose another method."


def _unmet_history_of_parts(
    needs: set[str], settings: Settings, before_request: Timeline | None, of_part: bool
) -> str | None:
    """Object if the method needs the history, and a part leaves now or has left a site that remains."""
    if "history" not in needs:
        return None
    if of_part or (before_request and _remaining_site_lost_a_part(settings, before_request)):
        return (
            "needs the history of the training, which cannot tell a part of a site from the rest. "
            "Choose another method."
        )
    return None


def _remaining_site_lost_a_part(settings: Settings, before_request: Timeline) -> bool:
    gone = {*settings.leaving, *before_request.removed()}
    records = [request.record for request in before_request.served if request.record.has_training_images]
    return any(forget_set.part.site not in gone for record in records for forget_set in record.parts)


def _unmet_public_data(needs: set[str], settings: Settings) -> str | None:
    """Object if the method needs public images, and the settings provide none."""
    sites_are_generated = settings.sites.split != "column"
    has_public_images = settings.unlearn.public_path or (sites_are_generated and settings.sites.public_share)
    if "public-data" not in needs or has_public_images:
        return None
    remedy = "Name a folder of them with --set unlearn.public-path=FOLDER"
    if sites_are_generated:
        remedy += " or, for a new run, set some aside with --set sites.public-share=0.1"
    return f"needs public images. {remedy}."


def _unmet_recovery(needs: set[str], settings: Settings) -> str | None:
    """Object if the method works only through recovery, and the settings turn recovery off."""
    if "recovery" in needs and not settings.recover.rounds:
        return "forgets nothing until it has recovered. Set recover.rounds to 1 or more."
    return None


def _why_no_history(settings: Settings, run: RunFolder | None) -> str | None:
    """Return why the run has no history, with a remedy, or None if it has one or will have one."""
    if settings.model.checkpoint:
        return "the model was trained elsewhere. Choose another method."
    if settings.train.history and (run is None or run.history.complete):
        return None
    if run and any(request.record.purged for request in run.requests()):
        return "it has been purged. Choose another method."
    return "the run keeps none. Choose another method, or start a new run with train.history = true."
