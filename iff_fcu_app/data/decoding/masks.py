"""Reads and writes masks. docs/tasks.md gives the rules by which their values become classes."""

import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from iff_fcu_app.core.arrays import Floats
from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.core.errors import abridged
from iff_fcu_app.data.decoding.images import PILLOW_FORMATS, read_file
from iff_fcu_app.data.decoding.pixels import Unreadable, check_size

WHITE = 255


def decode(path: Path, frame: Any, data: DataSettings, classes: int) -> NDArray[np.uint8]:
    """Return a mask at the model's size, with 0 for the background and the classes' numbers from 1.

    Args:
        path: The mask's file.
        frame: That of its decoded image.
        data: The settings that give the size and the classes' values.
        classes: The number of classes.

    Raises:
        Unreadable: The file is missing or damaged, does not fit its image, or has a value that is no class's.
    """
    if data.volume_size:
        full = _numbered(frame.mask_in(path), data, classes)
        return _with_every_class(full, frame.resized(full, order=0), frame.place_of)
    values = _open(read_file(path), classes)
    if values.shape != frame[::-1]:
        raise Unreadable(
            "it has {1} by {0} pixels, and the image {2} by {3}; save both alike".format(
                *values.shape, *frame
            )
        )
    full, size = _numbered(values, data, classes), data.image_size
    resized = np.array(Image.fromarray(full).resize((size, size), Image.Resampling.NEAREST))
    return _with_every_class(full, resized, lambda place: (place + 0.5) * size / full.shape - 0.5)


def _with_every_class(
    full: NDArray[np.uint8], resized: NDArray[np.uint8], place_of: Callable[[NDArray[Any]], Floats]
) -> NDArray[np.uint8]:
    """Return the mask `resized`, with one pixel for each class of the `full` mask that it has lost.

    A request for a class finds its images by their targets, so no small object may vanish. `place_of` leads
    from a pixel of the one mask to its place in the other.
    """
    for lost in np.setdiff1d(np.unique(full[full > 0]), resized):
        pixels = np.argwhere(full == lost)
        spare = np.argwhere(np.bincount(resized.ravel())[resized] > 1)
        if not len(spare):
            raise Unreadable("it has more classes than the model has pixels; raise the size")
        distances = np.square(spare - place_of(pixels[len(pixels) // 2])).sum(axis=1)
        resized[tuple(spare[distances.argmin()])] = lost
    return resized


def stored_values(data: DataSettings, classes: int) -> tuple[int, ...]:
    """Return the value that each of so many `classes` has in the files of masks."""
    if classes == 1 and not (data.mask_values or data.volume_size):
        return (WHITE,)
    return data.mask_values or tuple(range(1, classes + 1))


def _numbered(values: NDArray[Any], data: DataSettings, classes: int) -> NDArray[np.uint8]:
    """Return a mask's stored `values` as the numbers of the classes."""
    known = stored_values(data, classes)
    if classes == 1 and not data.mask_values and values.max() in (1, WHITE, 2**16 - 1):
        known = (values.max(),)
    mask = np.zeros(values.shape, np.uint8)
    for number, value in enumerate(known, 1):
        mask[values == value] = number
    if len(others := np.unique(values[(mask == 0) & (values != 0)])):
        raise Unreadable(
            f"it has values ({abridged([f'{value:g}' for value in others], 5)}) that are neither 0 nor a "
            f"class's ({abridged(known, 5)}); list the classes in data.classes and their values in "
            "data.mask-values, or save it without smoothing"
        )
    return mask


def _open(content: bytes, classes: int) -> NDArray[Any]:
    """Return the values in the file of a 2D mask with this `content`, turned as a viewer would show them."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=PILLOW_FORMATS)
        check_size(*image.size)
        is_jpeg = image.format == "JPEG"
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    except Unreadable:
        raise
    except Exception:  # Pillow raises many kinds for damaged files
        raise Unreadable("it is damaged, or is no picture; save it as PNG") from None
    if is_jpeg:
        grey = np.asarray(image.convert("L"))
        if classes > 1 or np.mean(abs(grey - WHITE / 2) < WHITE / 4) > 0.05 or 16 < grey.max() < 192:
            raise Unreadable("JPEG blurs all values but black and white; save it as PNG")
        return np.where(grey > WHITE // 2, WHITE, 0)
    if image.mode.startswith(("I", "F")) or image.mode == "L":
        return np.asarray(image)
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    if np.any(palette != palette[:, :1]):  # as in Pascal VOC, where the colours only show the numbers
        return np.asarray(image.getchannel(0))
    colours = np.asarray(image.convert("RGBA"))
    if colours[..., 3].min() < WHITE:
        raise Unreadable("it is partly transparent, which could mean either value; save it with no alpha")
    if np.all(colours[..., :3] == colours[..., :1]):
        return colours[..., 0]
    is_drawn = colours[..., :3].any(axis=-1)
    if classes > 1 or np.any(colours[is_drawn] != colours[is_drawn][0]):
        raise Unreadable(
            "it has several colours; save it with one grey level or palette number for each class"
        )
    return np.where(is_drawn, WHITE, 0)


def as_png(probabilities: NDArray[np.float32], frame: tuple[int, int], data: DataSettings) -> bytes:
    """Return a PNG file with the likeliest class of each pixel, at the full size in `frame`.

    `probabilities` has a map for the background and for each class, and `data` the classes' values.
    """
    file = io.BytesIO()
    Image.fromarray(at_full_size(probabilities, frame, stored_values(data, len(probabilities) - 1))).save(
        file, "PNG"
    )
    return file.getvalue()


def at_full_size(
    probabilities: NDArray[np.float32], frame: tuple[int, int], values: Sequence[int]
) -> NDArray[Any]:
    """Return the mask that `as_png` writes, with these `values` for the classes."""
    maps = (
        np.asarray(Image.fromarray(each).resize(frame, Image.Resampling.BILINEAR)) for each in probabilities
    )
    return likeliest(maps, values)


def likeliest(maps: Iterator[NDArray[Any]], values: Sequence[int]) -> NDArray[Any]:
    """Return a mask with the `values` of the likeliest classes. The `maps` begin with the background."""
    best = next(maps)
    mask = np.zeros(best.shape, np.min_scalar_type(max(values)))
    for value, probabilities in zip(values, maps, strict=True):
        mask[probabilities > best], best = value, np.maximum(best, probabilities)
    return mask
