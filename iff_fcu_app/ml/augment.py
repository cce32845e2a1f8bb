"""Augmentations, which are drawn for each image and applied to a whole batch on its device.

Images have the shape (n, 3, size, size), and values from 0 to 1. The strengths are those of FCU's released
code, and the crop is the usual one for CIFAR.
"""

from collections.abc import Callable, Collection

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from iff_fcu_app.ml.device import to_device

Random = np.random.Generator


def augment(images: Tensor, names: Collection[str], random: Random) -> Tensor:
    """Return a batch of images after some augmentations.

    Args:
        images: The batch, which is not changed.
        names: The augmentations to apply. They run in the order of `TRANSFORMS`.
        random: Draws which images change, and by how much.
    """
    for name, transform in TRANSFORMS.items():
        if name in names:
            images = transform(images, random)
    return images


def per_sample(values: ArrayLike, images: Tensor) -> Tensor:
    """Return `values`, one for each of the `images`, as a tensor that broadcasts over those images."""
    return _tensor_like(values, images).view(-1, 1, 1, 1)


def _tensor_like(values: ArrayLike, images: Tensor) -> Tensor:
    """Return `values` as a tensor with the dtype and the device of `images`."""
    return to_device(torch.as_tensor(values, dtype=images.dtype), images.device)


def _sometimes(chance: float, changed: Tensor, images: Tensor, random: Random) -> Tensor:
    """Return `images`, with each replaced by its `changed` version with the probability `chance`."""
    return torch.where(per_sample(random.random(len(images)), images) < chance, changed, images)


def _flip(images: Tensor, random: Random) -> Tensor:
    for axis in (2, 3):
        images = _sometimes(0.5, images.flip(axis), images, random)
    return images


def _horizontal_flip(images: Tensor, random: Random) -> Tensor:
    return _sometimes(0.5, images.flip(3), images, random)


def _crop(images: Tensor, random: Random) -> Tensor:
    """Pad the `images` with black by an eighth of their side, and cut each back at a random place."""
    count, _, side, _ = images.shape
    margin = side // 8
    padded = functional.pad(images, (margin,) * 4)
    corners = to_device(torch.from_numpy(random.integers(0, 2 * margin + 1, (2, count))), images.device)
    # Each window of the padded images is a view, so only the chosen ones are copied.
    windows = padded.unfold(2, side, 1).unfold(3, side, 1)
    return windows[torch.arange(count, device=images.device), :, corners[0], corners[1]]


def _transpose(images: Tensor, random: Random) -> Tensor:
    return _sometimes(0.5, images.transpose(2, 3), images, random)


def _brightness(images: Tensor, random: Random) -> Tensor:
    shift = per_sample(random.uniform(-0.2, 0.2, len(images)), images)
    return _sometimes(0.75, (images + shift).clamp(0, 1), images, random)


def _blur(images: Tensor, random: Random) -> Tensor:
    """Blur most of the `images`, each with its own Gaussian kernel of five taps."""
    sigma = random.uniform(0.5, 1.1, (len(images), 1))
    taps = np.exp(-0.5 * (np.arange(-2, 3) / sigma) ** 2)
    kernel = _tensor_like(np.repeat(taps / taps.sum(axis=1, keepdims=True), 3, axis=0), images)
    # Every channel of every image becomes one group of a separable convolution.
    planes = functional.pad(images, (2, 2, 2, 2), mode="reflect").flatten(0, 1)
    planes = functional.conv2d(planes, kernel.view(-1, 1, 5, 1), groups=len(kernel))
    planes = functional.conv2d(planes, kernel.view(-1, 1, 1, 5), groups=len(kernel))
    return _sometimes(0.7, planes.reshape(images.shape), images, random)


def _affine(images: Tensor, random: Random) -> Tensor:
    """Rotate, scale and shift most of the `images`."""
    count = len(images)
    angle = np.radians(random.uniform(-15, 15, count))
    scale = random.uniform(0.9, 1.1, count)
    x, y = random.uniform(-0.2, 0.2, (2, count))  # a tenth of the image, which spans -1 to 1
    cos = np.cos(angle) / scale
    sin = np.sin(angle) / scale
    matrices = _tensor_like(np.stack([cos, -sin, x, sin, cos, y], axis=1), images).view(count, 2, 3)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return _sometimes(0.85, functional.grid_sample(images, grid, align_corners=False), images, random)


TRANSFORMS: dict[str, Callable[[Tensor, Random], Tensor]] = {
    "crop": _crop,
    "flip": _flip,
    "horizontal-flip": _horizontal_flip,
    "transpose": _transpose,
    "brightness": _brightness,
    "blur": _blur,
    "affine": _affine,
}
