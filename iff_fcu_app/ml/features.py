"""Gets a model's features: the pooled inputs of its classifier, or its encoder's pooled output."""

import math
from typing import Any

from torch import Tensor, nn

from iff_fcu_app.core.errors import InputError

Convolution = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d


def features(model: Any, images: Tensor) -> Tensor:
    """Return the features of `images` under `model`, in the shape (n, d)."""
    if hasattr(model, "pooled_features"):
        pooled: Tensor = model.pooled_features(images)
    elif _is_timm_model(model):
        pooled = model.forward_head(model.forward_features(images), pre_logits=True)
    else:
        pooled = _from_hooks(model, images)
    return pooled


def _is_timm_model(model: object) -> bool:
    return hasattr(model, "pretrained_cfg") and hasattr(model, "forward_head")


def _from_hooks(model: nn.Module, images: Tensor) -> Tensor:
    """Return the features of `images` under any other `model`, averaged over positions.

    They are the input of the last linear or convolutional layer to run. If the model returns maps, they are
    the last of the smallest maps that a convolution gets, which is where its encoder ends.
    """
    last: Tensor | None = None  # both have their channels on the last axis
    smallest: Tensor | None = None

    def keep_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal last, smallest
        last = inputs[0].movedim(1, -1) if isinstance(layer, Convolution) else inputs[0]
        # A map of one position is a gate's, as in squeeze and excitation.
        is_map = isinstance(layer, Convolution) and _positions(last) > 1
        if is_map and (smallest is None or _positions(last) <= _positions(smallest)):
            smallest = last

    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear | Convolution))
    hooks = [layer.register_forward_pre_hook(keep_input) for layer in layers]
    try:
        outputs = model(images)
    finally:
        for hook in hooks:
            hook.remove()
    found = smallest if getattr(outputs, "ndim", 0) == images.ndim else last
    if found is None:
        raise InputError("The model runs no Linear or Conv2d layer. Give it one as its classifier.")
    return found.reshape(images.shape[0], -1, found.shape[-1]).mean(1)


def _positions(maps: Tensor) -> int:
    return math.prod(maps.shape[1:-1])


def input_layer(model: nn.Module) -> nn.Module:
    """Return the part of `model` that gets each batch once, whether for its outputs or for its features."""
    if _is_timm_model(model) or hasattr(model, "pooled_features"):
        return next((layer for layer in model.modules() if isinstance(layer, Convolution)), model)
    return model
