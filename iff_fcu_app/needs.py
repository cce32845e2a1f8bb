"""Whether a run can give a method what it declares that it needs."""

from iff_fcu_app.config import Settings, short_name
from iff_fcu_app.core import catalogue
from iff_fcu_app.core.store import RunFolder


def unmet_need(settings: Settings, run: RunFolder | None, first: bool) -> str | None:
    """The reason, with its remedy. `run` is None if its training is still to come."""
    name, needs = short_name(settings.unlearn.method), catalogue.find("method", settings.unlearn.method).needs
    if "ffmu-training" in needs and settings.train.strategy != "ffmu":
        return (
            f"{name} needs a model that was trained by its own scheme. Train one with "
            "--set train.strategy=ffmu, or use `iff-fcu compare`, which does."
        )
    if "first-request" in needs and not first:
        return f"{name} needs the model as it was trained, but a site has left since. Choose another method."
    if "history" in needs and (lack := _lack_of_history(settings, run)):
        return f"{name} needs the history of the training, but {lack}"
    generated = settings.sites.split != "column"
    if "public-data" in needs and not (
        settings.unlearn.public_path or (generated and settings.sites.public_share)
    ):
        other = " or, for a new run, set some aside with --set sites.public-share=0.1" * generated
        return (
            f"{name} needs public images at the server. "
            f"Name a folder of them with --set unlearn.public-path=FOLDER{other}."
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
