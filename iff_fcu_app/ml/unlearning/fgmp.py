"""Frequency-guided memory preservation (FGMP), which keeps the low frequencies of the trained weights.

A convolution's weight of the shape (out, in, h, w) is viewed as a matrix of in * h rows and w * out columns.
Other kernels are viewed alike: the columns take their last axis and their outputs, and the rows all the rest.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor, nn

MOST_AT_ONCE = 2**19  # the most weights in one batched transform. More would not fit a CPU's cache.


@dataclass(frozen=True)
class Fgmp:
    """One way to apply FGMP.

    Attributes:
        rule: Whether to follow the paper, or FCU's released code.
        ratio: The share of the frequencies on each axis that count as low.
        every_kernel: Whether the rule goes beyond `Conv2d`, to linear layers and other convolutions.
    """

    rule: Literal["paper", "released"]
    ratio: float
    every_kernel: bool = False

    def apply(self, model: nn.Module, trained: Mapping[str, Tensor]) -> None:
        """Restore a part of `model` in place, from the `trained` model's parameters."""
        if self.rule == "released":
            preserve_memory_as_released(model, trained, self.ratio, self.every_kernel)
        else:
            preserve_memory(model, trained, self.ratio, self.every_kernel)

    def share_of(self, model: nn.Module) -> float:
        """Return the share of the parameters of `model` whose frequencies are treated."""
        treated: list[Tensor]
        if self.rule == "released":
            treated = [
                parameter for parameter in model.parameters() if parameter.ndim in _axes(self.every_kernel)
            ]
        else:
            treated = list(_kernels(model, self.every_kernel).values())
        return sum(map(torch.numel, treated)) / sum(map(torch.numel, model.parameters()))


def _axes(every_kernel: bool) -> tuple[int, ...]:
    """Return the numbers of axes of the kernels that the released code's rule treats."""
    return (2, 4, 5) if every_kernel else (2, 4)


def _kernels(model: nn.Module, every_kernel: bool) -> dict[str, Tensor]:
    """Return the kernels of `model` that the paper's rule treats, by name."""
    kernels: dict[str, Tensor] = {}
    for prefix, layer in model.named_modules():
        for name, parameter in layer.named_parameters(prefix, recurse=False):
            if (
                name.endswith("weight")
                and parameter.ndim > 1
                and (every_kernel or isinstance(layer, nn.Conv2d))
            ):
                kernels[name] = parameter
    return kernels


@torch.no_grad()
def preserve_memory(
    model: nn.Module, trained: Mapping[str, Tensor], ratio: float, every_kernel: bool = False
) -> None:
    """Reset the low frequencies of every convolution to the trained model's, as the paper does.

    Args:
        model: The model that unlearns. It is changed in place.
        trained: The trained model's parameters, by name.
        ratio: The share of the frequencies on each axis that count as low.
        every_kernel: Whether to treat linear layers and convolutions other than `Conv2d` too.
    """
    # Kernels of the same shape can share one batched transform.
    pairs_by_shape = defaultdict(list)
    for name, kernel in _kernels(model, every_kernel).items():
        pairs_by_shape[kernel.shape].append((kernel, trained[name]))
    for shape, pairs in pairs_by_shape.items():
        batch_size = max(1, MOST_AT_ONCE // shape.numel())
        for start in range(0, len(pairs), batch_size):
            batch = pairs[start : start + batch_size]
            changes = _high_pass([weight - original for weight, original in batch], ratio)
            for (weight, original), change in zip(batch, changes, strict=True):
                torch.add(original, change, out=weight)


@torch.no_grad()
def preserve_memory_as_released(
    model: nn.Module, trained: Mapping[str, Tensor], ratio: float, every_kernel: bool = False
) -> None:
    """Reset all but the low frequencies' amplitudes to the trained model's, as FCU's released code does.

    That applies to the kernels of convolutional and linear layers. All other parameters are reset completely.

    Args:
        model: The model that unlearns. It is changed in place.
        trained: The trained model's parameters, by name.
        ratio: The share of the frequencies on each axis that count as low.
        every_kernel: Whether to treat 3D convolutions too.
    """
    for name, parameter in model.named_parameters():
        if parameter.ndim in _axes(every_kernel):
            parameter.copy_(_fuse_as_released(parameter, trained[name], ratio))
        else:
            parameter.copy_(trained[name])


def _high_pass(changes: list[Tensor], ratio: float) -> list[Tensor]:
    """Return the `changes` of some kernels, which have one shape, without their low frequencies.

    FGMP's definition transforms both the weight and the trained weight. Trained + highpass(weight - trained)
    gives the same with one transform.
    """
    matrices = torch.stack([_as_matrix(change) for change in changes])
    size = matrices.shape[1:]
    high = torch.fft.rfft2(matrices).masked_fill_(_low_band(size, ratio, matrices.device), 0)
    return [_as_weight(matrix, changes[0]) for matrix in torch.fft.irfft2(high, s=size)]


def _fuse_as_released(weight: Tensor, trained: Tensor, ratio: float) -> Tensor:
    """Return `trained` with the amplitudes of its low frequencies taken from `weight`."""
    matrix = _as_matrix(weight)
    unlearned = torch.fft.rfft2(matrix)
    original = torch.fft.rfft2(_as_matrix(trained))
    amplitude = torch.where(_low_band(matrix.shape, ratio, matrix.device), unlearned.abs(), original.abs())
    return _as_weight(torch.fft.irfft2(torch.polar(amplitude, original.angle()), s=matrix.shape), weight)


@lru_cache(maxsize=256)
def _low_band(size: tuple[int, int], ratio: float, device: torch.device) -> Tensor:
    """Return a mask of the frequencies with |k| <= ratio * n / 2 on both axes, laid out as rfft2 gives them.

    The mask is symmetric, so the inverse transform is real. A ratio of 0 leaves out even the mean.
    """

    def low_on_axis(n: int) -> Tensor:
        k = torch.arange(n, device=device)
        # This needs an exact fraction, since 0.7 * 180 / 2 is just under 63 in floating point.
        reach = math.floor(Fraction(str(ratio)) * n / 2) if ratio else -1
        return torch.minimum(k, n - k) <= reach

    rows, columns = size
    return low_on_axis(rows)[:, None] & low_on_axis(columns)[None, : columns // 2 + 1]


def _as_matrix(weight: Tensor) -> Tensor:
    """Return a kernel, `weight`, as the matrix that FGMP transforms."""
    if weight.ndim == 2:
        return weight
    return weight.movedim(0, -1).reshape(-1, weight.shape[-1] * len(weight))


def _as_weight(matrix: Tensor, like: Tensor) -> Tensor:
    """Undo `_as_matrix`: return `matrix` in the shape of the kernel `like`."""
    if like.ndim == 2:
        return matrix
    return matrix.reshape(*like.shape[1:], len(like)).movedim(-1, 0)
