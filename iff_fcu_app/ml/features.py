"""The pooled features that feed a model's classifier."""

from typing import Any

from torch import Tensor, nn

from iff_fcu_app.core.errors import InputError


def features(model: Any, images: Tensor) -> Tensor:
    if not _is_timms(model):
        return _from_hooks(model, images)[0]
    pooled: Tensor = model.forward_head(model.forward_features(images), pre_logits=True)
    return pooled


def features_and_logits(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    if not _is_timms(model):
        return _from_hooks(model, images)
    maps = model.forward_features(images)
    return model.forward_head(maps, pre_logits=True), model.forward_head(maps)


def _is_timms(model: object) -> bool:
    return hasattr(model, "pretrained_cfg") and hasattr(model, "forward_head")


def _from_hooks(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Features are the input of the last linear or convolutional layer to run, averaged over positions."""
    last: list[Tensor] = []

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        last[:] = [inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]]

    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    hooks = [layer.register_forward_pre_hook(keep) for layer in layers]
    try:
        logits = model(images)
    finally:
        for hook in hooks:
            hook.remove()
    if not last:
        raise InputError("The model runs no Linear or Conv2d layer. Give it one as its classifier.")
    return last[0].reshape(len(images), -1, last[0].shape[-1]).mean(1), logits
