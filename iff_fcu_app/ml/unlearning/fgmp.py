"""Frequency-guided memory preservation: keep the trained model's low frequencies.

A convolution weight (out, in, h, w) is viewed as a matrix of in * h rows and w * out columns.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache

import torch
from torch import Tensor, nn

MOST_AT_ONCE = 2**19  # weights in one batched transform. More would leave a CPU's cache.


@torch.no_grad()
def preserve_memory(model: nn.Module, trained: Mapping[str, Tensor], ratio: float) -> None:
    """The paper's rule, in place: every convolution's low band returns to the trained model's."""
    alike = defaultdict(list)
    for prefix, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d) and (name := f"{prefix}.weight") in trained:
            alike[layer.weight.shape].append((layer.weight, trained[name]))
    for shape, pairs in alike.items():
        for start in range(0, len(pairs), count := max(1, MOST_AT_ONCE // shape.numel())):
            batch = pairs[start : start + count]
            changes = _high_pass([weight - original for weight, original in batch], ratio)
            for (weight, original), change in zip(batch, changes, strict=True):
                torch.add(original, change, out=weight)


@torch.no_grad()
def preserve_memory_as_released(model: nn.Module, trained: Mapping[str, Tensor], ratio: float) -> None:
    """The rule of FCU's released code, in place: only the low band's amplitudes stay unlearned."""
    for name, parameter in model.named_parameters():
        is_matrix = parameter.ndim in (2, 4)
        parameter.copy_(_fuse_as_released(parameter, trained[name], ratio) if is_matrix else trained[name])


def _high_pass(changes: list[Tensor], ratio: float) -> list[Tensor]:
    """Trained + highpass(weight - trained) needs one transform, where the definition has two."""
    matrices = torch.stack([_as_matrix(change) for change in changes])
    size = matrices.shape[1:]
    high = torch.fft.rfft2(matrices).masked_fill_(_low_band(size, ratio, matrices.device), 0)
    return [_as_weight(matrix, changes[0]) for matrix in torch.fft.irfft2(high, s=size)]


def _fuse_as_released(weight: Tensor, trained: Tensor, ratio: float) -> Tensor:
    matrix = _as_matrix(weight)
    unlearned, original = torch.fft.rfft2(matrix), torch.fft.rfft2(_as_matrix(trained))
    amplitude = torch.where(_low_band(matrix.shape, ratio, matrix.device), unlearned.abs(), original.abs())
    return _as_weight(torch.fft.irfft2(torch.polar(amplitude, original.angle()), s=matrix.shape), weight)


@lru_cache(maxsize=256)
def _low_band(size: tuple[int, int], ratio: float, device: torch.device) -> Tensor:
    """The frequencies |k| <= ratio * n / 2 on both axes, laid out as rfft2 gives them.

    The box is symmetric, so the result is real. A ratio of 0 leaves out even the mean.
    """

    def axis(n: int) -> Tensor:
        k = torch.arange(n, device=device)
        # As a fraction, since 0.7 * 180 / 2 is just under 63 in floating point.
        reach = math.floor(Fraction(str(ratio)) * n / 2) if ratio else -1
        return torch.minimum(k, n - k) <= reach

    rows, columns = size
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
