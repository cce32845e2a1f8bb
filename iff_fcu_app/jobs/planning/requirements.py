"""Whether a run can give a method what it declares that it needs."""

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings, short_name
from iff_fcu_app.core.store.run_folder import RunFolder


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
    """The reason, with its remedy. `run` is None if its training is still to come."""
    name, needs = short_name(settings.unlearn.method), needs_of(settings)
    past = run and run.timeline(settings.leaving)
    if training := missing_training(settings):
        return (
            f"{name} needs a model that was trained by its own scheme. Train one with "
            f"--set train.strategy={training}, or use `iff-fcu compare`, which does."
        )
    if "first-request" in needs and len(settings.leaving) > 1:
        return f"{name} can remove one site only. Choose another method."
    if "first-request" in needs and past and past.latest_model() is not past.origin:
        since = "a site has left" if past.served else "it has been trained further"
        return f"{name} needs the model as it was trained, but {since} since. Choose another method."
    if "history" in needs and (lack := _lack_of_history(settings, run)):
        return f"{name} needs the history of the training, but {lack}"
    if "history" in needs and past and past.further():
        return f"{name} needs the training's history, which lacks the further rounds. Choose another method."
    rebuilt = [request for request in past.served if request.replaces_weights] if past else []
    if "trained-weights" in needs and rebuilt:
        return (
            f"{name} needs the weights that the history describes, but {rebuilt[0].method} has replaced "
            "them. Choose another method."
        )
    gone = {*settings.leaving, *(past.removed() if past else ())}
    if "history" in needs and (
        of_part or (past and any(p.site not in gone for p in past.site_registry().parts))
    ):
        return (
            f"{name} needs the history of the training, which cannot tell a part of a site from the rest. "
            "Choose another method."
        )
    generated = settings.sites.split != "column"
    if "public-data" in needs and not (
        settings.unlearn.public_path or (generated and settings.sites.public_share)
    ):
        other = " or, for a new run, set some aside with --set sites.public-share=0.1" * generated
        return (
            f"{name} needs public images. Name a folder of them with --set unlearn.public-path=FOLDER{other}."
        )
    if "recovery" in needs and not settings.recover.rounds:
        return f"{name} forgets nothing until it has recovered. Set recover.rounds to 1 or more."
    return None


def _lack_of_history(settings: Settings, run: RunFolder | None) -> str | None:
    if settings.model.checkpoint:
        return "the model was trained elsewhere. Choose another method."
    if settings.train.history and (run is None or run.history.complete):
        return None
    if run and any(request.record.purged for request in run.requests()):
        return "it has been purged. Choose another method."
    return "the run keeps none. Choose another method, or start a new run with train.history = true."
