"""A frozen backbone's features, which are kept beside a site's cached images and are purged with them.

Features are found by a hash of the pixels. So a run that deals the same images to other sites takes their
features over from the first run's entries.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Pixels
from iff_fcu_app.data.cache import CacheEntry, cache_folder
from iff_fcu_app.data.feature_files import FeatureFile, key_of_pixels, record_type

Features = NDArray[np.float32]


class FeatureCache:
    """The features that one backbone has given the images of one cache entry.

    Args:
        entry: The cache entry of the site.
        backbone: A hash of all that decides the features, apart from the pixels.
        width: The number of features of an image.
    """

    def __init__(self, entry: CacheEntry, backbone: str, width: int) -> None:
        self._entry = entry
        self._record = record_type(width)
        self._name = f"features-{backbone}-{width}.keys"
        self._own = FeatureFile(entry.folder / self._name, self._record)

    def __len__(self) -> int:
        return len(self._own)

    def get(self, images: Pixels, compute: Callable[[Pixels], Features]) -> Features:
        """Return the features of `images`. Those that no entry holds are made by `compute`, and stored."""
        records = np.zeros(len(images), self._record)
        records["key"] = [key_of_pixels(image.tobytes()) for image in images]
        new = missing = self._own.fill(records, np.arange(len(images)))
        if len(new):
            for other in self._other_files:
                missing = other.fill(records, missing)
            if len(missing):
                records["features"][missing] = compute(images[missing])
            with self._entry.locked():
                self._own.append(records[new])
        return np.ascontiguousarray(records["features"])

    @cached_property
    def _other_files(self) -> list[FeatureFile]:
        files = sorted(cache_folder().glob(f"*/{self._name}"))
        return [FeatureFile(file, self._record) for file in files if file.parent != self._entry.folder]
