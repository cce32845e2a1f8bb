"""A model that only runs forward, as the trained and the downgraded model do while a site unlearns."""

from collections import Counter
from typing import Any

import torch
from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.features import features


class FrozenModel:
    """A model in eval mode and without gradients, which is made faster for that use.

    Args:
        model: The model, on the device. It is changed, and is of no other use afterwards.
        device: Gives the device and the precision.
        shape: The shape of the model's input for one image.
        is_own: Whether the model is a user's own. Its layers then stay as they are, because it may read or
            compute their weights itself.
    """

    def __init__(
        self, model: nn.Module, device: Device, shape: tuple[int, ...], is_own: bool = False
    ) -> None:
        self._model = model.eval()
        self._device = device
        if not is_own:
            _fold_batch_norms(model, torch.zeros(1, *shape, device=device.target))
            if device.bf16:
                _cast_kernels_to_bf16(model)
        model.requires_grad_(False)

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        """Return the features of `images`."""
        with self._device.autocast():
            return features(self._model, images)


def _cast_kernels_to_bf16(model: nn.Module) -> None:
    """Cast the convolutional and linear layers of `model` once, where autocast would in every step."""
    for layer in model.modules():
        if type(layer) in (nn.Conv2d, nn.Linear):
            layer.bfloat16()


def _fold_batch_norms(model: nn.Module, image: Tensor) -> None:
    """Fold each BatchNorm of `model` into the convolution before it, where that changes no answer."""
    for conv, norm in _foldable_pairs(model, image):
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        # timm's BatchNormAct2d includes an activation, which must still run.
        replacement = norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity()
        norm.forward = replacement.forward


@torch.enable_grad()
def _foldable_pairs(model: nn.Module, image: Tensor) -> list[tuple[nn.Conv2d, Any]]:
    """Return each convolution whose output goes to one BatchNorm and nowhere else, with that BatchNorm.

    This runs `model` on `image`, and reads the connections from autograd's graph. A node of that graph stands
    for the tensor that it has made.
    """
    conv_of_node: dict[Any, Any] = {}
    norm_inputs: list[tuple[Any, Any]] = []
    runs: Counter[nn.Module] = Counter()

    def after_conv(conv: nn.Module, _: object, output: Tensor) -> None:
        conv_of_node[output.grad_fn] = conv
        runs[conv] += 1

    def before_norm(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norm_inputs.append((inputs[0].grad_fn, norm))
        runs[norm] += 1

    hooks = []
    for layer in model.modules():
        if type(layer) is nn.Conv2d:
            hooks.append(layer.register_forward_hook(after_conv))
        elif type(layer) in (nn.BatchNorm2d, BatchNormAct2d):
            hooks.append(layer.register_forward_pre_hook(before_norm))
    output_node = model(image.requires_grad_()).grad_fn
    for hook in hooks:
        hook.remove()

    uses = _count_uses(output_node)
    pairs = []
    for node, norm in norm_inputs:
        if node not in conv_of_node:
            continue
        conv = conv_of_node[node]
        if uses[node] == 1 and runs[conv] == 1 and runs[norm] == 1 and norm.track_running_stats:
            pairs.append((conv, norm))
    return pairs


def _count_uses(output_node: Any) -> Counter[Any]:
    """Return how many operations read each node of the autograd graph that ends in `output_node`."""
    uses: Counter[Any] = Counter()
    unvisited = [output_node]
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            uses[node] += 1
            if node is not None and uses[node] == 1:
                unvisited.append(node)
    return uses
