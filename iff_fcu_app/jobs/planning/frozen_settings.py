"""Refuses settings and jobs that contradict a frozen backbone, or that need one and lack it."""

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError


def check_frozen_backbone(job: str, settings: Settings) -> None:
    """Raise an InputError if `model.freeze` does not go with the other `settings`, or with the `job`."""
    model = settings.model
    solves_head = registry.find("strategy", settings.train.strategy).solves_head
    if not model.freeze:
        if solves_head:
            raise InputError("train.strategy = 'ridge' needs a frozen backbone. Add --set model.freeze=true.")
        if model.layers or model.random_features:
            raise InputError(
                "model.layers and model.random-features are for a frozen backbone. Drop them, or add "
                "--set model.freeze=true --set train.strategy=ridge."
            )
        return
    if not solves_head:
        raise InputError("With model.freeze, only the head is fitted. Add --set train.strategy=ridge.")
    if model.checkpoint or model.downgraded:
        raise InputError(
            "model.checkpoint is a model that has learnt from the sites, so it cannot be a frozen backbone. "
            "For weights that never saw them, load those in your own model.name, and drop model.checkpoint "
            "and model.downgraded."
        )
    if settings.compute.quorum:
        raise InputError("A frozen backbone has one round, which needs every site. Drop compute.quorum.")
    if settings.train.fraction < 1:
        raise InputError("A frozen backbone has one round, which needs every site. Drop train.fraction.")
    if job == "train-more" and not settings.train_more.accept_new_data:
        raise InputError(
            "The run's head is solved, so further rounds would change nothing. To add new sites or images, "
            "give --accept-new-data."
        )
    if settings.audit.rounds:
        raise InputError("A solved head cannot be trained further. Drop --rounds, or set audit.rounds=0.")
