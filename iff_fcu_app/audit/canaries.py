"""Canaries: harmless changes that a site makes to its training images by secret coin flips.

A model that never saw the site cannot know how the coins fell, so a test on the canaries has a known null
distribution and needs no retrained model. Stored runs test for the canaries that they planted, so the draws
here must never change.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Pixels, Rows
from iff_fcu_app.core.config import CanarySettings

MOST_CELLS = 32  # on each side of the noise. Finer noise would not survive blurring or resampling


class Canaries:
    """One site's canaries, and the training images that carry them.

    There are two kinds. A noisy image keeps its label, and a coin makes each of its cells a little lighter or
    darker. A twin is given a random wrong label, and a coin decides whether it is trained with that label or
    with its true one. Outside classification, the task turns that label into a wrong target.

    Args:
        secret: The site's private seed, from which all coins are drawn.
        settings: The noise's amplitude, and the shares of the images that carry each kind.
        labels: The true labels of the training images that the site had in the first training.
        classes: The number of classes.
        present: The positions in `labels` of the images that the site still has.
        free: For each present image, whether it may carry a canary. One with a marker's texture may not.

    Attributes:
        noisy: For each present image, whether it is trained with noise.
        twins: For each present image, whether it is a twin.
        mislabelled: For each present image, whether it is a twin that is trained with its wrong label.
        wrong_labels: Each present image's wrong label. Only those of the twins are ever used.
    """

    def __init__(
        self,
        secret: bytes,
        settings: CanarySettings,
        labels: Rows,
        classes: int,
        present: Rows,
        free: NDArray[np.bool_],
    ) -> None:
        self._secret = hashlib.sha256(b"canaries" + secret).digest()
        self._amplitude = settings.noise
        self._positions = present
        random = np.random.RandomState(np.frombuffer(self._secret, "<u4"))
        for_twins, for_noise, coin, for_label = random.random_sample((len(labels), 4))[present].T

        self.twins = free & (for_twins < settings.twins)
        self.mislabelled = self.twins & (coin < 0.5)
        steps = 1 + (for_label * (classes - 1)).astype(np.int64)
        self.wrong_labels = (labels[present] + steps) % classes
        noisy_share = settings.share if settings.noise else 0
        self.noisy = free & ~self.twins & (for_noise < noisy_share)

    def training_labels(self, labels: Rows) -> Rows:
        """Return the present images' `labels`, with the wrong label for each mislabelled twin."""
        return np.where(self.mislabelled, self.wrong_labels, labels)

    def with_noise(self, images: Pixels, rows: Rows, sign: int = 1) -> Pixels:
        """Return a copy of some training images, in which the noisy ones have their noise.

        Args:
            images: The images.
            rows: Their rows among the present images.
            sign: 1 for the noise that is trained on, or -1 for its mirror image, which never is.
        """
        images = images.copy()
        noisy = self.noisy[rows]
        if noisy.any():
            # The amplitude follows each image's contrast, so that a faint image is not drowned.
            contrast = images[noisy].std(axis=tuple(range(1, images.ndim - 1)), dtype=np.float64).mean(axis=1)
            levels = (
                np.ceil(self._amplitude * contrast).astype(np.int16).reshape(-1, *[1] * (images.ndim - 1))
            )
            noise = sign * levels * self._coins(rows[noisy], images.shape[1:])
            images[noisy] = np.clip(images[noisy] + noise, 0, 255)
        return images

    def _coins(self, rows: Rows, shape: tuple[int, ...]) -> NDArray[np.int16]:
        """Return +1 or -1 for every value of the images at `rows`. The pixels of a cell share their coins."""
        *sides, channels = shape
        cells = [min(side, MOST_CELLS) for side in sides]
        count = math.prod(cells) * channels
        streams = [
            hashlib.shake_128(self._secret + position.to_bytes(8, "little")).digest(count // 8 + 1)
            for position in self._positions[rows].tolist()
        ]
        packed = np.frombuffer(b"".join(streams), np.uint8).reshape(len(rows), -1)
        bits = np.unpackbits(packed, axis=1, count=count).reshape(len(rows), *cells, channels)
        for axis, side in enumerate(sides):
            bits = bits.take(np.arange(side) * cells[axis] // side, axis=1 + axis)
        return 2 * bits.astype(np.int16) - 1
