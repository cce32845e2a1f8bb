"""Stands in for oneDNN, the CPU's convolution library, where that is slow or wrong."""

import weakref
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# oneDNN rearranges a kernel in each pass. For a large one on a tiny map, that takes longer than the sums.
LARGE_KERNEL, TINY_MAP = 2**19, 4  # weights, and output positions


def replace_convolutions(model: nn.Module, channels_last: bool, bf16: bool) -> None:
    for layer in (layer for layer in model.modules() if isinstance(layer, nn.Conv2d)):
        if (large := channels_last and _is_plain_and_large(layer)) or (bf16 and layer.stride[-1] > 1):
            # A weak reference, so that the model is freed at once.
            layer.forward = partial(_forward, weakref.proxy(layer), large)  # type: ignore[method-assign]


def _is_plain_and_large(layer: nn.Conv2d) -> bool:
    plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return type(layer) is nn.Conv2d and plain and layer.weight.numel() >= LARGE_KERNEL


def _forward(layer: Any, large: bool, images: Tensor) -> Any:
    if large:
        places = _places(images.shape[2:], layer.kernel_size, layer.dilation, layer.padding, layer.stride)
        if places.shape[0] * places.shape[1] <= TINY_MAP:
            return _as_product(layer, images, places)
    if images.shape[-1] >= layer.stride[-1]:
        return layer.__class__.forward(layer, images)
    # In bf16, oneDNN gives garbage as the weights' gradient when the input is narrower than the stride.
    with torch.autocast("cpu", enabled=False):
        return layer.__class__.forward(layer, images.to(next(layer.parameters()).dtype))


def _as_product(layer: nn.Conv2d, images: Tensor, places: Tensor) -> Tensor:
    pixels = functional.pad(images.flatten(2).transpose(1, 2), (0, 0, 1, 0))
    patches = pixels.index_select(1, places.flatten()).view(len(images), *places.shape[:2], -1)
    kernel = layer.weight.permute(0, 2, 3, 1).flatten(1)
    return functional.linear(patches, kernel, layer.bias).permute(0, 3, 1, 2)


@lru_cache(maxsize=256)
@torch.inference_mode(False)  # so that training can use what inference has cached
def _places(size: tuple[int, int], *geometry: tuple[int, int]) -> Tensor:
    """For each output row, column and tap: the input's position, counted from 1. Padding is 0."""
    (kernel, dilation, padding, stride), numbers = geometry, torch.arange(1, size[0] * size[1] + 1)
    places = functional.pad(numbers.view(size), (padding[1], padding[1], padding[0], padding[0]))
    for axis in (0, 1):
        places = places.unfold(axis, dilation[axis] * (kernel[axis] - 1) + 1, stride[axis])
    return places[..., :: dilation[0], :: dilation[1]].flatten(2).contiguous()
