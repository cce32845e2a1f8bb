"""Draws masks and boxes on images. These show patients, so they are made only where the images are."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from iff_fcu_app.core.arrays import Pixels
from iff_fcu_app.core.tasks.detection import CORNERS, LABEL, PADDING

# The classes take these in turn.
COLOURS = np.array(
    [(0, 230, 118), (255, 196, 0), (41, 121, 255), (245, 0, 87), (0, 229, 255), (213, 0, 249)], np.uint8
)
LEAST_SIDE = 256  # to which a volume's slice is enlarged


def with_mask(picture: Image.Image, mask: NDArray[Any]) -> Image.Image:
    """Return a copy of `picture` with the outlines of the classes in `mask`, which has its size."""
    from scipy.ndimage import maximum_filter, minimum_filter

    width = 1 + 2 * (1 + min(mask.shape) // 400)
    is_outline = (mask > 0) & (minimum_filter(mask, width) != maximum_filter(mask, width))
    pixels = np.array(picture.convert("RGB"))
    pixels[is_outline] = COLOURS[(mask[is_outline] - 1) % len(COLOURS)]
    return Image.fromarray(pixels)


def with_boxes(picture: Image.Image, boxes: NDArray[Any], classes: Sequence[str] = ()) -> Image.Image:
    """Return a copy of `picture` with the `boxes` of a target or a prediction, and any names of `classes`."""
    picture = picture.convert("RGB")
    draw = ImageDraw.Draw(picture)
    for box in boxes[boxes[:, LABEL] != PADDING]:
        edges, label = (box[CORNERS] * (picture.size * 2)).tolist(), int(box[LABEL])
        colour = tuple(COLOURS[label % len(COLOURS)].tolist())
        draw.rectangle(edges, outline=colour, width=max(2, min(picture.size) // 250))
        if classes:
            draw.text(
                (edges[0] + 4, edges[1] + 2), classes[label], colour, stroke_width=1, stroke_fill="black"
            )
    return picture


def slice_of(volume: Pixels, mask: NDArray[Any] | None = None) -> tuple[Image.Image, NDArray[Any]]:
    """Return one axial slice of `volume` and of its `mask`, enlarged, with the patient's right on the left.

    It is the slice with most of the mask, or else the middle one.
    """
    mask = np.zeros(volume.shape[:3], np.uint8) if mask is None else mask
    level = np.count_nonzero(mask, axis=(0, 1)).argmax() if mask.any() else volume.shape[2] // 2
    factor = max(1, LEAST_SIDE // min(volume.shape[:2]))
    picture, mask = (
        each[::-1, ::-1, level].T.repeat(factor, 0).repeat(factor, 1) for each in (volume[..., 0], mask)
    )
    return Image.fromarray(picture), mask


def as_png(picture: Image.Image) -> bytes:
    """Return the file of `picture`."""
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
