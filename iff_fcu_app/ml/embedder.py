"""Computes a frozen backbone's features, with bits that depend on the image alone."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Pixels
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.ml.batches import Batcher
from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.ridge_model import RidgeModel, one_thread

MOST_IMAGES, MOST_PIXELS = 16, 2**20  # in one batch


class Embedder:
    """Turns images into features that depend neither on their batch nor on the number of threads.

    Every batch is padded to one size and runs in one thread, so the same kernels always do the work. The
    threads share out the batches. If an image's place or its neighbours still matter, batches hold one image.

    Args:
        spec: The model's description.
        model: The model, on the CPU.
        device: The device to compute on. Its precision must be fp32.
        threads: The number of batches that run at a time.

    Attributes:
        batch_size: The number of images in each batch.
    """

    def __init__(self, spec: ModelSpec, model: RidgeModel, device: Device, threads: int) -> None:
        device.place(model, spec.channels_last)
        # Hooks make a model unsafe to share between threads, so each gets a copy with the same tensors.
        tensors = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._models = [copy.deepcopy(model, dict(tensors)) for _ in range(threads)]
        self._batcher = Batcher(spec, device, MOST_IMAGES)
        self.batch_size = min(MOST_IMAGES, MOST_PIXELS // spec.image_size**2)
        if not self._is_independent_of_batch(spec.image_size):
            self.batch_size = 1

    def __call__(self, images: Pixels) -> NDArray[np.float32]:
        """Return the features of `images`."""
        batches = math.ceil(len(images) / self.batch_size)
        share = math.ceil(batches / len(self._models)) * self.batch_size
        shares = [images[start : start + share] for start in range(0, len(images), share)]
        with one_thread(), ThreadPoolExecutor(len(shares)) as pool:
            embedded = np.concatenate(list(pool.map(self._embed, self._models, shares)))
        if not np.isfinite(embedded).all():
            raise InputError("The backbone gives NaN or infinite features. Mend it, or choose another.")
        return embedded

    def _is_independent_of_batch(self, size: int) -> bool:
        """Return whether random images keep their bits when each moves on by a place, behind a new image."""
        images = np.random.default_rng(0).integers(0, 256, (self.batch_size + 1, size, size, 3), np.uint8)
        return np.array_equal(self(images[1:])[:-1], self(images[:-1])[1:])

    @torch.no_grad()
    def _embed(self, model: RidgeModel, images: Pixels) -> NDArray[np.float32]:
        torch.set_num_threads(1)  # a new thread has its own count
        embedded = []
        for start in range(0, len(images), self.batch_size):
            rows = np.arange(start, start + self.batch_size).clip(max=len(images) - 1)
            embedded += [model.embed(batch) for batch in self._batcher.in_order(images[rows])]
        return torch.cat(embedded)[: len(images)].cpu().numpy()
