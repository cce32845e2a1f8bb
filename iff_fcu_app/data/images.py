"""The one decoder: training and prediction see the same pixels."""

import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from iff_fcu_app.data.dataset import Source
from iff_fcu_app.errors import InputError

SUFFIXES = (".jpg", ".jpeg", ".png")
MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 2**29


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def load(source: Source, size: int) -> tuple[NDArray[np.uint8], bytes]:
    """Return the image as (size, size, 3), and the bytes that it was decoded from."""
    if not isinstance(source, Path):
        return _resized(Image.fromarray(source), size), source.tobytes()
    too_large = f"{source}: over the limit of {MAX_PIXELS:,} pixels or 512 MiB"
    try:
        if source.stat().st_size > MAX_FILE_BYTES:
            raise InputError(too_large)
        content = source.read_bytes()
        with Image.open(io.BytesIO(content), formats=("JPEG", "PNG")) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            return _resized(ImageOps.exif_transpose(image), size), content
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except UnidentifiedImageError:
        raise InputError(f"{source}: not a JPEG or PNG image") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises all three for damaged files
        raise InputError(f"{source}: {getattr(error, 'strerror', None) or error}") from None


def _resized(image: Image.Image, size: int) -> NDArray[np.uint8]:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))
