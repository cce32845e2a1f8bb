"""The one decoder: training and prediction see the same pixels."""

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
TASK_SIZE = 16  # images; one at a time, small ones would cost more to hand over than to decode


@dataclass(frozen=True)
class Decoded:
    pixels: NDArray[np.uint8]  # (size, size, 3)
    content: bytes  # a digest of the file
    picture: bytes  # a digest of the full-size picture, whatever its format; empty if it is all black
    repaired: bool


def decode_all(sources: Sequence[Source], size: int, rules: DicomRules) -> Iterator[list[Decoded | str]]:
    """Decode on all cores, and yield the results in order, a few at a time. Text tells of a fault."""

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
    starts, window = range(0, len(sources), TASK_SIZE), 8 * threads
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(starts), window):  # which bounds the images that wait in memory
            # The libraries warn of odd metadata, and a warning can quote it.
            with warnings.catch_warnings(action="ignore"):
                yield from pool.map(task, starts[first : first + window])


def decode(source: Source, size: int, rules: DicomRules) -> Decoded:
    repaired = False
    if isinstance(source, EmbeddedImage):
        array = np.ascontiguousarray(source.open_array()[source.row])
        content, image = array.tobytes(), Image.fromarray(array)
    elif is_dicom(content := _read(source)) or source.suffix.lower() in DICOM_SUFFIXES:
        from iff_fcu_app.data.decoding import dicom

        array, repaired = dicom.picture(content, rules)
        image = Image.fromarray(array)
    else:
        image = _open(content)
    image = image.convert("RGB")
    picture = hashlib.sha256(repr(image.size).encode())
    picture.update(image.tobytes())
    pixels = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
    return Decoded(
        pixels, hashlib.sha256(content).digest(), picture.digest() if image.getbbox() else b"", repaired
    )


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
    """As a viewer shows it, with 8 bits a channel."""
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
            return Image.fromarray(255 - levels if tags.get(PHOTOMETRIC_INTERPRETATION) == 0 else levels)
        if image.mode in ("I", "F"):  # which have no agreed white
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
    """A smaller second page is only a thumbnail, or a pyramid's next level."""
    size = image.size
    try:
        image.seek(1)
        return image.width >= size[0]
    except EOFError:
        return False
    finally:
        image.seek(0)
