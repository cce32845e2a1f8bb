"""The decoder that training and prediction share, so that both see the same pixels."""

import hashlib
import io
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import joblib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from iff_fcu_app.core.config import DicomRules
from iff_fcu_app.data.dataset import EmbeddedImage, Source
from iff_fcu_app.data.decoding.pixels import Unreadable, check_size, grey_levels, min_max
from iff_fcu_app.data.files import DICOM_SUFFIXES, FORMATS, is_dicom

MAX_FILE_BYTES = 2**29
# The images that a thread gets at a time. A single small one would cost more to hand over than to decode.
TASK_SIZE = 16


@dataclass(frozen=True)
class Decoded:
    """One decoded image.

    Attributes:
        pixels: The resized RGB picture, of shape (size, size, 3).
        content: A digest of the file.
        picture: A digest of the full-size picture, whatever its format. It is empty if the picture is all
            black.
        repaired: Whether the file was one of RSNA's slices that need repair.
    """

    pixels: NDArray[np.uint8]
    content: bytes
    picture: bytes
    repaired: bool


def decode_all(sources: Sequence[Source], size: int, rules: DicomRules) -> Iterator[list[Decoded | str]]:
    """Decode images on all cores, and yield the results in order, a few at a time.

    Args:
        sources: The images.
        size: The side of the square to resize each image to.
        rules: How DICOM values become grey levels.

    Yields:
        Lists with one result for each image: the decoded image, or a text that says why it is unreadable.
    """

    def task(start: int) -> list[Decoded | str]:
        results: list[Decoded | str] = []
        for source in sources[start : start + TASK_SIZE]:
            try:
                results.append(decode(source, size, rules))
            except Unreadable as fault:
                results.append(str(fault))
        return results

    # Threads suffice, since the codecs and NumPy release the interpreter lock.
    threads = joblib.cpu_count()
    starts = range(0, len(sources), TASK_SIZE)
    window = 8 * threads  # the tasks that are handed out at a time, which bounds the images in memory
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(starts), window):
            # The libraries warn of odd metadata, and a warning can quote it.
            with warnings.catch_warnings(action="ignore"):
                yield from pool.map(task, starts[first : first + window])


def decode(source: Source, size: int, rules: DicomRules) -> Decoded:
    """Decode one image.

    Args:
        source: The image's file, or its place in an array.
        size: The side of the square to resize it to.
        rules: How DICOM values become grey levels.

    Raises:
        Unreadable: The file is missing, damaged, too large, or not a single picture.
    """
    content, image, repaired = _load(source, rules)
    image = image.convert("RGB")
    picture = hashlib.sha256(repr(image.size).encode())
    picture.update(image.tobytes())
    is_black = image.getbbox() is None
    return Decoded(
        pixels=np.asarray(image.resize((size, size), Image.Resampling.BILINEAR)),
        content=hashlib.sha256(content).digest(),
        picture=b"" if is_black else picture.digest(),
        repaired=repaired,
    )


def stored_bytes(source: Source) -> bytes:
    """Return the bytes that an image's `content` is the digest of, or raise Unreadable."""
    if isinstance(source, EmbeddedImage):
        return np.ascontiguousarray(source.open_array()[source.row]).tobytes()
    return _read(source)


def _load(source: Source, rules: DicomRules) -> tuple[bytes, Image.Image, bool]:
    """Return an image's stored bytes, its full-size picture, and whether that needed the RSNA repair."""
    if isinstance(source, EmbeddedImage):
        array = np.ascontiguousarray(source.open_array()[source.row])
        return array.tobytes(), Image.fromarray(array), False
    content = _read(source)
    if is_dicom(content) or source.suffix.lower() in DICOM_SUFFIXES:
        from iff_fcu_app.data.decoding import dicom  # only DICOM files pay for pydicom's import

        array, repaired = dicom.picture(content, rules)
        return content, Image.fromarray(array), repaired
    return content, _open(content), False


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Unreadable("over the limit of 512 MiB")
        if not path.is_file():
            raise Unreadable("not a file")
        return path.read_bytes()
    except OSError as error:
        raise Unreadable(error.strerror) from None


def _open(content: bytes) -> Image.Image:
    """Return the picture in a JPEG, PNG or TIFF file as a viewer shows it, with 8 bits a channel."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=("JPEG", "PNG", "TIFF"))
        check_size(*image.size)
        tags = dict(getattr(image, "tag_v2", {}))
        if image.format == "TIFF" and _is_stack(image):
            raise Unreadable("a TIFF with several pages; save the page that is meant by itself")
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # Pillow would clip these to 8 bits
            white = 2 ** tags.get(BITSPERSAMPLE, [16])[0] - 1
            levels = grey_levels(np.asarray(image), 0, white)
            zero_is_white = tags.get(PHOTOMETRIC_INTERPRETATION) == 0
            return Image.fromarray(255 - levels if zero_is_white else levels)
        if image.mode in ("I", "F"):  # 32-bit values have no agreed white
            return Image.fromarray(min_max(np.asarray(image)))
        return image.convert("RGB")
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable.too_large() from None
    except UnidentifiedImageError:
        raise Unreadable(f"not a {FORMATS} image") from None
    except Exception as error:  # Pillow raises many kinds for damaged files
        raise Unreadable(f"damaged ({error})") from None


def _is_stack(image: Image.Image) -> bool:
    """Return whether a TIFF has several pages. A smaller second page is a thumbnail or a pyramid's level."""
    size = image.size
    try:
        image.seek(1)
        return image.width >= size[0]
    except EOFError:
        return False
    finally:
        image.seek(0)
