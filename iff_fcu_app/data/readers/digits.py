"""Reads the 8x8 handwritten digits that come with scikit-learn."""

import hashlib

import numpy as np
from sklearn.datasets import load_digits

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.data.dataset import Dataset, EmbeddedImage, NameColumn, Progress

WHITE = 16


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """List the digits with their labels.

    Args:
        settings: The data's settings. A path in them is ignored, with a note.
        with_sites: Is ignored, since the digits name no sites.
        progress: Is not called.
    """
    digits = load_digits()
    pixels = np.rint(digits.images * (255 / WHITE)).astype(np.uint8)
    stamp = hashlib.sha256(pixels.tobytes()).hexdigest()
    ignored = "data.path is ignored, since data.format = 'digits'. For your own data, set data.format too."
    return Dataset(
        sources=[EmbeddedImage("digits", stamp, row, lambda: pixels) for row in range(len(pixels))],
        labels=NameColumn(tuple(str(name) for name in digits.target_names), digits.target.astype(np.int64)),
        notes=(ignored,) if settings.path else (),
    )
