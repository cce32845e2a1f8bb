"""Stands in for oneDNN, the CPU's convolution library, where that is slow or wrong."""

import weakref
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# oneDNN rearranges a kernel in each pass. For a large one on a tiny map, that takes longer than the sums.
LARGE_KERNEL = 2**19  # the fewest weights of a large kernel
TINY_MAP = 4  # the most output positions of a tiny map

Pair = tuple[int, int]  # a value for the height, and one for the width


def replace_convolutions(model: nn.Module, channels_last: bool, bf16: bool) -> None:
    """Give another `forward` to each convolution for which oneDNN could be slow or wrong.

    Args:
        model: The model, on the CPU. It is changed in place.
        channels_last: Whether the model uses that memory layout. Only then may a large kernel run as a
            matrix product, whose output has that layout.
        bf16: Whether the model runs in bf16, in which a strided convolution can get a wrong gradient.
    """
    for layer in model.modules():
        if not isinstance(layer, nn.Conv2d | nn.Conv3d):
            continue
        is_large = channels_last and isinstance(layer, nn.Conv2d) and _is_plain_and_large(layer)
        if is_large or (bf16 and layer.stride[-1] > 1):
            # The reference is weak, so that no cycle keeps the model from being freed at once.
            layer.forward = partial(_forward, weakref.proxy(layer), is_large)  # type: ignore[method-assign]


def _is_plain_and_large(layer: nn.Conv2d) -> bool:
    """Return whether `layer` has a large kernel, and nothing that `_as_product` cannot reproduce."""
    plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return type(layer) is nn.Conv2d and plain and layer.weight.numel() >= LARGE_KERNEL


def _forward(layer: Any, is_large: bool, images: Tensor) -> Any:
    """Run the convolution `layer` on `images`: as a matrix product, as usual, or without autocast."""
    if is_large:
        places = _places(images.shape[2:], layer.kernel_size, layer.dilation, layer.padding, layer.stride)
        if places.shape[0] * places.shape[1] <= TINY_MAP:
            return _as_product(layer, images, places)
    if images.shape[-1] >= layer.stride[-1]:
        return layer.__class__.forward(layer, images)
    # In bf16, oneDNN gives garbage as the weights' gradient when the input is narrower than the stride.
    with torch.autocast("cpu", enabled=False):
        return layer.__class__.forward(layer, images.to(next(layer.parameters()).dtype))


def _as_product(layer: nn.Conv2d, images: Tensor, places: Tensor) -> Tensor:
    """Return the convolution as one matrix product of the kernel and the patches at `places`."""
    # A pixel of zeros goes first, as place 0, and stands for all the padding.
    pixels = functional.pad(images.flatten(2).transpose(1, 2), (0, 0, 1, 0))
    patches = pixels.index_select(1, places.flatten()).view(len(images), *places.shape[:2], -1)
    kernel = layer.weight.permute(0, 2, 3, 1).flatten(1)
    return functional.linear(patches, kernel, layer.bias).permute(0, 3, 1, 2)


@lru_cache(maxsize=256)
@torch.inference_mode(False)  # so that training can use what inference has cached
def _places(size: Pair, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Tensor:
    """Return the input pixel that each tap of the kernel reads, in the shape (rows, columns, taps).

    The rows and columns are the output's. The input's pixels are counted from 1, and 0 stands for padding.
    """
    numbers = torch.arange(1, size[0] * size[1] + 1)
    places = functional.pad(numbers.view(size), (padding[1], padding[1], padding[0], padding[0]))
    for axis in (0, 1):
        places = places.unfold(axis, dilation[axis] * (kernel[axis] - 1) + 1, stride[axis])
    return places[..., :: dilation[0], :: dilation[1]].flatten(2).contiguous()
