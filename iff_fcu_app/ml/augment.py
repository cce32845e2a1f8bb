"""Augmentations, which are drawn for each image and applied to a whole batch on its device.

Images have the shape (n, channels, *sides), and values from 0 to 1. The strengths are those of FCU's released
code, and the crop is the usual one for CIFAR.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import compress, product

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional

from iff_fcu_app.core.arrays import Floats, Pixels
from iff_fcu_app.ml.device import to_device

Random = np.random.Generator
# How each image of a batch has been moved, as the matrices of `affine_grid`. Their axes run from the last.
Move = Floats
Augmented = tuple[Tensor, Move | None]


def augment(
    images: Tensor, names: Collection[str], random: Random, moves: list[Move] | None = None
) -> Tensor:
    """Return a batch of images after some augmentations.

    Args:
        images: The batch, which is not changed.
        names: The augmentations to apply. They run in the order of `TRANSFORMS`.
        random: Draws which images change, and by how much.
        moves: Gets each move of the images, so that their masks or boxes can follow.
    """
    for name, transform in TRANSFORMS.items():
        if name in names:
            images, move = transform(images, random)
            if moves is not None and move is not None:
                moves.append(move)
    return images


def orientations(pixels: Pixels, names: Collection[str]) -> Iterator[tuple[Pixels, Move]]:
    """Yield the `pixels` in each orientation that the augmentations `names` give them, with that move."""
    count = pixels.ndim - 2
    flippable = range(count) if "flip" in names else [_left_to_right(count)] * ("horizontal-flip" in names)
    for transposed, *flips in product(range(1 + ("transpose" in names)), *[(False, True)] * len(flippable)):
        axes = np.array(list(compress(flippable, flips)), np.int64)
        view, move = np.flip(pixels, (1 + axes).tolist()), np.eye(count, count + 1)
        move[count - 1 - axes] *= -1
        if transposed:
            view, move[:, -3:-1] = view.swapaxes(1, 2), move[:, [-2, -3]]
        yield view, np.tile(move, (len(pixels), 1, 1))


def _left_to_right(axes: int) -> int:
    """Return the axis that runs across: the last of a picture's two `axes`, or the first of a volume's."""
    return 1 if axes == 2 else 0


def per_sample(values: ArrayLike, images: Tensor) -> Tensor:
    """Return `values`, one for each of the `images`, as a tensor that broadcasts over those images."""
    return tensor_like(values, images).view(-1, *[1] * (images.ndim - 1))


def tensor_like(values: ArrayLike, images: Tensor) -> Tensor:
    """Return `values` as a tensor with the dtype and the device of `images`."""
    return to_device(torch.as_tensor(values, dtype=images.dtype), images.device)


def _sometimes(
    chance: float, changed: Tensor, images: Tensor, random: Random
) -> tuple[Tensor, NDArray[np.bool_]]:
    """Return `images`, each replaced by its `changed` version by this `chance`, and which are."""
    chosen = random.random(len(images)).astype(np.float32) < np.float32(chance)
    return torch.where(per_sample(chosen, images) > 0, changed, images), chosen


def _at_rest(images: Tensor) -> Move:
    axes = images.ndim - 2
    return np.tile(np.eye(axes, axes + 1), (len(images), 1, 1))


def _mirrored(images: Tensor, random: Random, axes: Collection[int]) -> Augmented:
    move = _at_rest(images)
    for axis in axes:
        images, chosen = _sometimes(0.5, images.flip(axis), images, random)
        move[chosen, images.ndim - 1 - axis] *= -1
    return images, move


def _flip(images: Tensor, random: Random) -> Augmented:
    return _mirrored(images, random, range(2, images.ndim))


def _horizontal_flip(images: Tensor, random: Random) -> Augmented:
    return _mirrored(images, random, [2 + _left_to_right(images.ndim - 2)])


def _crop(images: Tensor, random: Random) -> Augmented:
    """Pad the `images` with black by an eighth of their side, and cut each back at a random place."""
    count, _, side, _ = images.shape
    margin = side // 8
    padded = functional.pad(images, (margin,) * 4)
    places = random.integers(0, 2 * margin + 1, (2, count))
    corners = to_device(torch.from_numpy(places), images.device)
    # Each window of the padded images is a view, so only the chosen ones are copied.
    windows = padded.unfold(2, side, 1).unfold(3, side, 1)
    move = _at_rest(images)
    move[:, :, 2] = 2 * (places[::-1].T - margin) / side
    return windows[torch.arange(count, device=images.device), :, corners[0], corners[1]], move


def _transpose(images: Tensor, random: Random) -> Augmented:
    images, chosen = _sometimes(0.5, images.transpose(2, 3), images, random)
    move = _at_rest(images)
    move[chosen, -2:] = move[chosen, -2:][:, ::-1]
    return images, move


def _brightness(images: Tensor, random: Random) -> Augmented:
    shift = per_sample(random.uniform(-0.2, 0.2, len(images)), images)
    return _sometimes(0.75, (images + shift).clamp(0, 1), images, random)[0], None


def _blur(images: Tensor, random: Random) -> Augmented:
    """Blur most of the `images`, each with its own Gaussian kernel of five taps."""
    sigma = random.uniform(0.5, 1.1, (len(images), 1))
    taps = np.exp(-0.5 * (np.arange(-2, 3) / sigma) ** 2)
    kernel = tensor_like(np.repeat(taps / taps.sum(axis=1, keepdims=True), 3, axis=0), images)
    # Every channel of every image becomes one group of a separable convolution.
    planes = functional.pad(images, (2, 2, 2, 2), mode="reflect").flatten(0, 1)
    planes = functional.conv2d(planes, kernel.view(-1, 1, 5, 1), groups=len(kernel))
    planes = functional.conv2d(planes, kernel.view(-1, 1, 1, 5), groups=len(kernel))
    return _sometimes(0.7, planes.reshape(images.shape), images, random)[0], None


def _affine(images: Tensor, random: Random) -> Augmented:
    """Rotate, scale and shift most of the `images`."""
    count = len(images)
    angle = np.radians(random.uniform(-15, 15, count))
    scale = random.uniform(0.9, 1.1, count)
    x, y = random.uniform(-0.2, 0.2, (2, count))  # a tenth of the image, which spans -1 to 1
    cos = np.cos(angle) / scale
    sin = np.sin(angle) / scale
    move = np.stack([cos, -sin, x, sin, cos, y], axis=1).reshape(count, 2, 3)
    grid = functional.affine_grid(tensor_like(move, images), list(images.shape), align_corners=False)
    images, chosen = _sometimes(
        0.85, functional.grid_sample(images, grid, align_corners=False), images, random
    )
    return images, np.where(chosen[:, None, None], move, _at_rest(images))


TRANSFORMS: dict[str, Callable[[Tensor, Random], Augmented]] = {
    "crop": _crop,
    "flip": _flip,
    "horizontal-flip": _horizontal_flip,
    "transpose": _transpose,
    "brightness": _brightness,
    "blur": _blur,
    "affine": _affine,
}
