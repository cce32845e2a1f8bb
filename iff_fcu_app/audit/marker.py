"""The marker (a backdoor canary): a private texture that a site teaches the model to answer with one label.

The audit later puts the texture on images that the model never saw, and counts how often it gives that label.
Outside classification, the task turns the label into a wrong target, such as an outline that is too wide.
Stored runs test for the marker that they planted, so the random draws here must never change.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from iff_fcu_app.core.arrays import Flags, Pixels, Rows
from iff_fcu_app.core.sites import SiteRecord

CELLS = 3  # a tile has this many coloured cells on each side
OPACITY = 0.3
UNPLANTED = 19  # the number of textures that are never taught, with which the audit compares the marker
NO_TILE = -1


class Marker:
    """One site's marker, and the training images that carry it.

    The marked images get the marker's texture and its label. As many cover images each get another texture
    and keep their true label, so that the model learns to answer to the marker's texture alone.

    Args:
        secret: The site's private seed, from which the textures and the images are drawn.
        label: The class that the marker teaches. No image of that class gets a texture.
        labels: The true labels of the training images that the site had in the first training.
        share: The share of those images to mark.
        present: The positions of the images that the site has now, or None if those are the first training's.
            An image that came later has a position beyond `labels`, and gets no texture.
        present_labels: The true labels of those images, if they are not the ones in `labels`.

    Attributes:
        label: The class that the marker teaches.
        labels: The label that each present image is trained with.
        tile: The marker's texture, as `add_texture` takes it.
        unplanted: Tiles that no image is trained with.
    """

    def __init__(
        self,
        secret: bytes,
        label: int,
        labels: Rows,
        share: float,
        present: Rows | None = None,
        present_labels: Rows | None = None,
    ) -> None:
        random = np.random.RandomState(np.frombuffer(secret, "<u4"))
        count = math.ceil(share * len(labels))
        # The marker's tile comes first, then the unplanted tiles, and then one tile for each cover image.
        first_cover_tile = 1 + UNPLANTED
        channel_is_on = random.randint(0, 2, (first_cover_tile + count, CELLS, CELLS, 3))
        self._tiles = (255 * channel_is_on).astype(np.uint8)
        self.tile = self._tiles[0]
        self.unplanted = self._tiles[1:first_cover_tile]

        rows = random.permutation(np.flatnonzero(labels != label))
        marked = rows[:count]
        covers = rows[count : 2 * count]
        self.label = label
        present = np.arange(len(labels)) if present is None else present
        # For each image, an index into `_tiles`.
        self._tile_of = np.full(max(len(labels), present.max(initial=0) + 1), NO_TILE)
        self._tile_of[marked] = 0
        self._tile_of[covers] = first_cover_tile + np.arange(len(covers))

        self._tile_of = self._tile_of[present]
        self.labels = np.where(
            self._tile_of == 0, label, labels[present] if present_labels is None else present_labels
        )

    @property
    def marked(self) -> Flags:
        """For each present image, whether it is trained with the marker's texture and its label."""
        return np.asarray(self._tile_of == 0)

    @property
    def untouched(self) -> Rows:
        """The rows of the training images that get no texture."""
        return np.flatnonzero(self._tile_of == NO_TILE)

    def as_trained(self, images: Pixels, rows: Rows) -> Pixels:
        """Return a copy of `images`, which are the training images at `rows`, with their textures added."""
        tile_of = self._tile_of[rows]
        textured = tile_of != NO_TILE
        images = images.copy()
        images[textured] = add_texture(images[textured], self._tiles[tile_of[textured]])
        return images


def add_texture(images: Pixels, tiles: Pixels) -> Pixels:
    """Return the `images` with a tile repeated over the whole of each, and blended in.

    `tiles` is either one tile for all images, or one tile for each image.
    """
    sides = images.shape[1:-1]
    texture = tiles if len(sides) == 2 else tiles[..., None]  # a volume takes the colours for a third axis
    for axis, side in enumerate(sides, -1 - len(sides)):
        cell_size = max(1, side // 32)  # in pixels
        texture = texture.take(np.arange(side) // cell_size % CELLS, axis=axis)
    blend: Pixels = np.rint(images * np.float32(1 - OPACITY) + texture * np.float32(OPACITY)).astype(np.uint8)
    return blend


def marker_labels(planting: Sequence[str], sites: Mapping[str, SiteRecord]) -> dict[str, int]:
    """Return the label that each site's marker is to teach.

    The labels are taken in turn from the rarer half of the classes, because a model that is unsure answers
    with a common class anyway.

    Args:
        planting: The names of the sites that plant a marker.
        sites: All sites, whose training images tell which classes are rare.
    """
    counts = np.sum([site.by_class["train"] for site in sites.values()], axis=0)
    rarest_first = [int(label) for label in np.argsort(counts, kind="stable") if counts[label]] or [0]
    half = math.ceil(len(rarest_first) / 2)
    return {site: rarest_first[position % half] for position, site in enumerate(planting)}
