"""Frequency-guided memory preservation: keep the trained model's low frequencies.

A convolution weight (out, in, h, w) is viewed as a matrix of in * h rows and w * out columns.
"""

import math
from fractions import Fraction

import torch
from torch import Tensor, nn


@torch.no_grad()
def preserve_memory(model: nn.Module, trained: nn.Module, ratio: float) -> None:
    """The paper's rule, in place: every convolution's low band returns to the trained model's."""
    for module, original in zip(model.modules(), trained.modules(), strict=True):
        if isinstance(module, nn.Conv2d) and isinstance(original, nn.Conv2d):
            module.weight.copy_(fuse(module.weight, original.weight, ratio))


@torch.no_grad()
def preserve_memory_as_released(model: nn.Module, trained: nn.Module, ratio: float) -> None:
    """The rule of FCU's released code, in place: only the low band's amplitudes stay unlearned."""
    for parameter, original in zip(model.parameters(), trained.parameters(), strict=True):
        is_matrix = parameter.ndim in (2, 4)
        parameter.copy_(fuse_as_released(parameter, original, ratio) if is_matrix else original)


def fuse(weight: Tensor, trained: Tensor, ratio: float) -> Tensor:
    """trained + highpass(weight - trained), which needs one transform where the definition has two."""
    change = _as_matrix(weight - trained)
    high = torch.fft.rfft2(change).masked_fill(_low_band(change, ratio), 0)
    return trained + _as_weight(torch.fft.irfft2(high, s=change.shape), weight)


def fuse_as_released(weight: Tensor, trained: Tensor, ratio: float) -> Tensor:
    matrix = _as_matrix(weight)
    unlearned, original = torch.fft.rfft2(matrix), torch.fft.rfft2(_as_matrix(trained))
    amplitude = torch.where(_low_band(matrix, ratio), unlearned.abs(), original.abs())
    return _as_weight(torch.fft.irfft2(torch.polar(amplitude, original.angle()), s=matrix.shape), weight)


def _low_band(matrix: Tensor, ratio: float) -> Tensor:
    """The frequencies |k| <= ratio * n / 2 on both axes, laid out as rfft2 gives them.

    The box is symmetric, so the result is real. A ratio of 0 leaves out even the mean.
    """

    def axis(n: int) -> Tensor:
        k = torch.arange(n, device=matrix.device)
        # As a fraction, since 0.7 * 180 / 2 is just under 63 in floating point.
        reach = math.floor(Fraction(str(ratio)) * n / 2) if ratio else -1
        return torch.minimum(k, n - k) <= reach

    rows, columns = matrix.shape
    return axis(rows)[:, None] & axis(columns)[None, : columns // 2 + 1]


def _as_matrix(weight: Tensor) -> Tensor:
    if weight.ndim == 2:
        return weight
    out, into, height, width = weight.shape
    return weight.permute(1, 2, 3, 0).reshape(into * height, width * out)


def _as_weight(matrix: Tensor, like: Tensor) -> Tensor:
    if like.ndim == 2:
        return matrix
    out, into, height, width = like.shape
    return matrix.reshape(into, height, width, out).permute(3, 0, 1, 2)
