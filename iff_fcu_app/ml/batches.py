"""Draws batches from an array of uint8 images, and normalises them on the device."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from iff_fcu_app.core.arrays import Pixels, Rows
from iff_fcu_app.ml.augment import Move, augment
from iff_fcu_app.ml.device import Device, to_device

if TYPE_CHECKING:
    from iff_fcu_app.core.model_spec import ModelSpec


def shuffled_rows(size: int, batch_size: int, random: np.random.Generator) -> Iterator[Rows]:
    """Yield the rows of full batches without end, going through the images in a new order in each epoch.

    A batch can span epochs, so no site is too small for a batch, and no epoch ends in a batch of one image.

    Args:
        size: The number of images.
        batch_size: The number of rows in each batch.
        random: Draws the order.
    """
    waiting = np.empty(0, dtype=np.int64)
    while True:
        while len(waiting) < batch_size:
            waiting = np.concatenate([waiting, random.permutation(size)])
        yield waiting[:batch_size]
        waiting = waiting[batch_size:]


def balanced_rows(
    labels: NDArray[np.int64], balance: float, batch_size: int, random: np.random.Generator
) -> Iterator[Rows]:
    """Yield the rows of batches without end, drawn with replacement and in favour of rare classes.

    Args:
        labels: Each image's class.
        balance: An image's chance is proportional to its class's count ** -balance. With 1, all classes are
            drawn equally often.
        batch_size: The number of rows in each batch.
        random: Draws the rows.
    """
    class_sizes = np.bincount(labels)[labels]  # for each image, the size of its class
    edges = np.cumsum(class_sizes ** -float(balance))
    while True:
        yield np.searchsorted(edges[:-1], random.random(batch_size) * edges[-1], side="right")


class Batcher:
    """Turns uint8 images, whose channels come last, into the model's input on the device.

    Args:
        spec: Gives the model's normalisation and its memory layout.
        device: The device that the model is on.
        batch_size: The number of images in each batch of `in_order`.
    """

    def __init__(self, spec: "ModelSpec", device: Device, batch_size: int) -> None:
        self.device = device
        self.batch_size = batch_size
        self._layout = torch.channels_last if spec.channels_last else torch.contiguous_format
        by_channel = (1, -1, *[1] * len(spec.sides))
        self._mean = torch.tensor(spec.mean, device=device.target).view(by_channel)
        self._std = torch.tensor(spec.std, device=device.target).view(by_channel)

    def keep_on_device(self, pixels: Pixels) -> Pixels | Tensor:
        """Return `pixels` on the GPU if it has room, so that no step waits for them, or else unchanged."""
        if self.device.can_keep(pixels.nbytes):
            return torch.tensor(pixels, device=self.device.target)
        return pixels

    def take(self, images: Pixels | Tensor, rows: Rows) -> Pixels | Tensor:
        """Return the `rows` of `images`, wherever `keep_on_device` has put them."""
        if isinstance(images, Tensor):
            return images[to_device(torch.from_numpy(rows), images.device)]
        return images[rows]

    def augmented(
        self,
        pixels: Pixels | Tensor,
        augmentations: Collection[str],
        random: np.random.Generator,
        moves: list[Move] | None = None,
    ) -> Tensor:
        """Return images as one augmented and normalised batch.

        Args:
            pixels: The images, as an array or on the device.
            augmentations: The names of the augmentations to apply.
            random: Draws the augmentations.
            moves: Gets each move of the images.
        """
        return self._normalised(augment(self._on_device(pixels), augmentations, random, moves))

    def in_order(self, pixels: Pixels) -> Iterator[Tensor]:
        """Yield `pixels` as normalised batches, in their order and without augmentation."""
        for start in range(0, len(pixels), self.batch_size):
            # Copied, because the cache is mapped read-only.
            yield self._normalised(self._on_device(np.array(pixels[start : start + self.batch_size])))

    def _on_device(self, pixels: Pixels | Tensor) -> Tensor:
        """Return `pixels` on the device, with their channels first and with values from 0 to 1."""
        return to_device(torch.as_tensor(pixels), self.device.target).movedim(-1, 1) / 255

    def _normalised(self, images: Tensor) -> Tensor:
        return ((images - self._mean) / self._std).contiguous(memory_format=self._layout)
