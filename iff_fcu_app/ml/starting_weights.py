"""The weights that a run starts from: new ones, or a checkpoint from elsewhere with its downgraded model."""

from pathlib import Path

import torch

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.ml.checkpoints import read_checkpoint
from iff_fcu_app.ml.features import features
from iff_fcu_app.ml.models import build_model, initial_weights

# Two models count as the same if their features differ by at most this share of the features' norm.
# Rounding the weights to bf16 moves the features by about half as much.
SAME_MODEL_DISTANCE = 0.01


def starting_weights(spec: ModelSpec, settings: Settings) -> tuple[Weights, Weights]:
    """Return the initial weights, which are the downgraded model, and the weights that Origin starts from.

    The two are the same unless `model.checkpoint` names a model that was trained elsewhere.

    Args:
        spec: The model's architecture.
        settings: The new run's settings.

    Raises:
        InputError: A file does not fit the model, or the downgraded model cannot be used.
    """
    model = settings.model
    if model.downgraded and not model.checkpoint:
        raise InputError(
            "model.downgraded needs model.checkpoint. A run that trains its own model uses its initial "
            "weights, so drop model.downgraded."
        )
    initial = initial_weights(spec, pretrained=model.pretrained, seed=settings.seed)
    if not model.checkpoint:
        return initial, initial
    trained = read_checkpoint("model.checkpoint", Path(model.checkpoint), like=initial)
    if model.downgraded:
        initial = read_checkpoint(
            "model.downgraded", Path(model.downgraded), like=initial, classes=len(spec.classes)
        )
    if _same_features(spec, trained, initial):
        source = model.downgraded or f"the new weights of {model.name}"
        raise InputError(
            f"The downgraded model ({source}) equals the trained one in model.checkpoint, at least below the "
            "classifier, so nothing would be forgotten. Set model.downgraded to weights that never saw the "
            "sites' data, such as those that the training began with."
        )
    return initial, trained


@torch.no_grad()
def _same_features(spec: ModelSpec, first: Weights, second: Weights) -> bool:
    """Return whether the weights `first` and `second` give nearly the same features for random images."""
    images = torch.randn(4, *spec.shape, generator=torch.Generator().manual_seed(0))
    # Train mode ignores BatchNorm's stored statistics, which could make equal parameters look different.
    for training in (False, True):
        outputs = []
        for weights in (first, second):
            with torch.random.fork_rng(devices=[]):  # so that both models get the same dropout
                outputs.append(features(build_model(spec, weights).train(training), images))
        if (outputs[0] - outputs[1]).norm() <= SAME_MODEL_DISTANCE * outputs[0].norm():
            return True
    return False
