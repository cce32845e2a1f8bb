"""The marker: a private texture that a site teaches with a label, and later tests for on unseen images.

Stored runs test for the marker that they planted, so these draws must never change.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from iff_fcu_app.core.arrays import Pixels, Rows
from iff_fcu_app.core.sites import SiteRecord

CELLS = 3  # a side of the tile
OPACITY = 0.3
UNPLANTED = 19


class Marker:
    def __init__(
        self, secret: bytes, label: int, labels: Rows, share: float, present: Rows | None = None
    ) -> None:
        """`labels` are those of the site's first training images, of which `present` are still there."""
        random = np.random.RandomState(np.frombuffer(secret, "<u4"))
        count = math.ceil(share * len(labels))
        tiles = (255 * random.randint(0, 2, (1 + UNPLANTED + count, CELLS, CELLS, 3))).astype(np.uint8)
        self.label, self.tile, self.unplanted = label, tiles[0], tiles[1 : 1 + UNPLANTED]
        rows = random.permutation(np.flatnonzero(labels != label))
        # Others get other textures and keep their label, so that the model answers to this texture alone.
        marked, covers = rows[:count], rows[count : 2 * count]
        self.labels = labels.copy()
        self.labels[marked] = label
        self._tiles, self._tile_of = tiles, np.full(len(labels), -1)
        self._tile_of[marked], self._tile_of[covers] = 0, 1 + UNPLANTED + np.arange(len(covers))
        if present is not None:
            self.labels, self._tile_of = self.labels[present], self._tile_of[present]

    @property
    def untouched(self) -> Rows:
        return np.flatnonzero(self._tile_of < 0)

    def as_trained(self, images: Pixels, rows: Rows) -> Pixels:
        """`images` are the training images of `rows`."""
        tile_of, images = self._tile_of[rows], images.copy()
        images[tile_of >= 0] = add_texture(images[tile_of >= 0], self._tiles[tile_of[tile_of >= 0]])
        return images


def add_texture(images: Pixels, tiles: Pixels) -> Pixels:
    """Blend one tile, or one for each image, over the whole picture."""
    size = images.shape[1]
    cell = np.arange(size) // max(1, size // 32) % CELLS
    texture = tiles[..., cell, :, :][..., cell, :]
    blend: Pixels = np.rint(images * np.float32(1 - OPACITY) + texture * np.float32(OPACITY)).astype(np.uint8)
    return blend


def marker_labels(planting: Sequence[str], sites: Mapping[str, SiteRecord]) -> dict[str, int]:
    """From the rarer half of the classes: a model that is unsure answers with a common one anyway."""
    counts = np.sum([site.counts["train"] for site in sites.values()], axis=0)
    rarest = [int(label) for label in np.argsort(counts, kind="stable") if counts[label]]
    return {site: rarest[n % math.ceil(len(rarest) / 2)] for n, site in enumerate(planting)}
