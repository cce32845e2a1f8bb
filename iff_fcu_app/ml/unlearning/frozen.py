"""A model that only answers, as the trained and the downgraded one do in the leaving site's step."""

from collections import Counter
from typing import Any

import torch
from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.features import features, features_and_logits


class FrozenModel:
    def __init__(self, model: nn.Module, device: Device, image_size: int, is_own: bool = False) -> None:
        """`model` is changed, and of no other use afterwards."""
        self._model, self._device = model.eval(), device
        if not is_own:  # a user's model may read or compute its layers' weights itself
            _fold(model, torch.zeros(1, 3, image_size, image_size, device=device.target))
            for layer in model.modules() if device.bf16 else ():
                if type(layer) in (nn.Conv2d, nn.Linear):
                    layer.bfloat16()  # once, where autocast would in every step
        model.requires_grad_(False)

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        with self._device.autocast():
            return features(self._model, images)

    @torch.no_grad()
    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        with self._device.autocast():
            return features_and_logits(self._model, images)


def _fold(model: nn.Module, image: Tensor) -> None:
    for conv, norm in _pairs(model, image):
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        norm.forward = (norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity()).forward


@torch.enable_grad()
def _pairs(model: nn.Module, image: Tensor) -> list[tuple[nn.Conv2d, Any]]:
    """Each convolution whose output goes to one BatchNorm and nowhere else. Autograd's graph tells."""
    makers, pairs, runs = dict[Any, Any](), list[tuple[Any, Any]](), Counter[nn.Module]()

    def made(conv: nn.Module, _: object, output: Tensor) -> None:
        makers[output.grad_fn] = conv
        runs[conv] += 1

    def taken(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        pairs.append((inputs[0].grad_fn, norm))
        runs[norm] += 1

    hooks = [
        layer.register_forward_hook(made)
        if type(layer) is nn.Conv2d
        else layer.register_forward_pre_hook(taken)
        for layer in model.modules()
        if type(layer) in (nn.Conv2d, nn.BatchNorm2d, BatchNormAct2d)
    ]
    uses, waiting = Counter[Any](), [model(image.requires_grad_()).grad_fn]
    for hook in hooks:
        hook.remove()
    while waiting:
        for node, _ in waiting.pop().next_functions:
            uses[node] += 1
            waiting += [node] * (node is not None and uses[node] == 1)
    return [
        (makers[node], norm)
        for node, norm in pairs
        if node in makers and uses[node] == runs[makers[node]] == runs[norm] == 1 and norm.track_running_stats
    ]
