"""Gets a model's features, which are the pooled inputs of its classifier."""

from typing import Any

from torch import Tensor, nn

from iff_fcu_app.core.errors import InputError


def features(model: Any, images: Tensor) -> Tensor:
    """Return the features of `images` under `model`, in the shape (n, d)."""
    if not _is_timm_model(model):
        return _from_hooks(model, images)
    pooled: Tensor = model.forward_head(model.forward_features(images), pre_logits=True)
    return pooled


def _is_timm_model(model: object) -> bool:
    return hasattr(model, "pretrained_cfg") and hasattr(model, "forward_head")


def _from_hooks(model: nn.Module, images: Tensor) -> Tensor:
    """Return the features of `images` under a `model` that is not one of timm's.

    The features are the input of the last linear or convolutional layer to run, averaged over positions.
    """
    last_input: Tensor | None = None  # with its channels on the last axis

    def keep_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal last_input
        last_input = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]

    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    hooks = [layer.register_forward_pre_hook(keep_input) for layer in layers]
    try:
        model(images)
    finally:
        for hook in hooks:
            hook.remove()
    if last_input is None:
        raise InputError("The model runs no Linear or Conv2d layer. Give it one as its classifier.")
    return last_input.reshape(images.shape[0], -1, last_input.shape[-1]).mean(1)


def input_layer(model: nn.Module) -> nn.Module:
    """Return the part of `model` that gets each batch once, whether for its logits or for its features."""
    if _is_timm_model(model):
        return next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), model)
    return model
