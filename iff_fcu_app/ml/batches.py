"""From a uint8 array to normalised batches on the device."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from iff_fcu_app.core.arrays import Pixels, Rows
from iff_fcu_app.ml.augment import augment
from iff_fcu_app.ml.device import Device, to_device

if TYPE_CHECKING:
    from iff_fcu_app.core.model_spec import ModelSpec


def shuffled_rows(size: int, batch_size: int, random: np.random.Generator) -> Iterator[Rows]:
    """Endless full batches. Epochs run into each other, so no site is too small and no batch is of one."""
    waiting = np.empty(0, dtype=np.int64)
    while True:
        while len(waiting) < batch_size:
            waiting = np.concatenate([waiting, random.permutation(size)])
        yield waiting[:batch_size]
        waiting = waiting[batch_size:]


def balanced_rows(
    labels: NDArray[np.int64], balance: float, batch_size: int, random: np.random.Generator
) -> Iterator[Rows]:
    """Endless batches, drawn with replacement. An image's chance goes as its class's count ** -balance."""
    edges = np.cumsum(np.bincount(labels)[labels] ** -float(balance))
    while True:
        yield np.searchsorted(edges[:-1], random.random(batch_size) * edges[-1], side="right")


class Batcher:
    def __init__(self, spec: "ModelSpec", device: Device, batch_size: int) -> None:
        self.device, self.batch_size = device, batch_size
        self._layout = torch.channels_last if spec.channels_last else torch.contiguous_format
        self._mean = torch.tensor(spec.mean, device=device.target).view(1, -1, 1, 1)
        self._std = torch.tensor(spec.std, device=device.target).view(1, -1, 1, 1)

    def keep_on_device(self, pixels: Pixels) -> Pixels | Tensor:
        """On a GPU if it has room, so that no step waits for its images."""
        return (
            torch.tensor(pixels, device=self.device.target) if self.device.can_keep(pixels.nbytes) else pixels
        )

    def take(self, images: Pixels | Tensor, rows: Rows) -> Pixels | Tensor:
        return (
            images[to_device(torch.from_numpy(rows), images.device)]
            if isinstance(images, Tensor)
            else images[rows]
        )

    def augmented(
        self, pixels: Pixels | Tensor, augmentations: Collection[str], random: np.random.Generator
    ) -> Tensor:
        return self._normalised(augment(self._on_device(pixels), augmentations, random))

    def in_order(self, pixels: Pixels) -> Iterator[Tensor]:
        for start in range(0, len(pixels), self.batch_size):
            # Copied, because the cache is mapped read-only.
            yield self._normalised(self._on_device(np.array(pixels[start : start + self.batch_size])))

    def _on_device(self, pixels: Pixels | Tensor) -> Tensor:
        return to_device(torch.as_tensor(pixels), self.device.target).permute(0, 3, 1, 2) / 255

    def _normalised(self, images: Tensor) -> Tensor:
        return ((images - self._mean) / self._std).contiguous(memory_format=self._layout)
