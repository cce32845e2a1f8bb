"""Decodes 2D images."""

import hashlib
import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from iff_fcu_app.core.config import DicomRules
from iff_fcu_app.data.dataset import EmbeddedImage, Source
from iff_fcu_app.data.decoding.pixels import Decoded, Trait, Unreadable, check_size, grey_levels, min_max
from iff_fcu_app.data.files import DICOM_SUFFIXES, FORMATS, is_dicom, is_nifti, slices_in

MAX_FILE_BYTES = 2**29
FLAT_LEVELS = 16  # a picture that spans fewer grey levels has lost its contrast
PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM")


def decode(source: Source, size: int, rules: DicomRules) -> Decoded:
    """Decode one image.

    Args:
        source: The image's file, or its place in an array.
        size: The side of the square to resize it to.
        rules: How DICOM values become grey levels.

    Raises:
        Unreadable: The file is missing, damaged, too large, or not a single picture.
    """
    content, image, traits = load(source, rules)
    image = image.convert("RGB")
    picture = hashlib.sha256(repr(image.size).encode())
    picture.update(image.tobytes())
    is_black = image.getbbox() is None
    pixels = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
    # The small picture nearly always shows the contrast, which spares a pass over the large one.
    if (
        np.ptp(pixels[..., 1]) < FLAT_LEVELS
        and np.ptp(np.array(image.getextrema()), axis=1).max() < FLAT_LEVELS
    ):
        traits |= Trait.FLAT
    if len(image.getcolors(2) or ()) == 2:
        traits |= Trait.TWO_TONE
    return Decoded(
        pixels=pixels,
        content=hashlib.sha256(content).digest(),
        picture=b"" if is_black else picture.digest(),
        traits=traits,
        frame=image.size,
    )


def content_digest(source: Source) -> bytes:
    """Return the digest of an image's file or of a series' files, or raise Unreadable."""
    if isinstance(source, EmbeddedImage):
        return hashlib.sha256(np.ascontiguousarray(source.open_array()[source.row]).tobytes()).digest()
    if not source.is_dir():
        return hashlib.sha256(read_file(source)).digest()
    digests = sorted(hashlib.sha256(read_file(file)).digest() for file in slices_in(source))
    return hashlib.sha256(b"".join(digests)).digest()


def load(source: Source, rules: DicomRules) -> tuple[bytes, Image.Image, Trait]:
    """Return an image's stored bytes, its full-size picture, and the traits of its file."""
    if isinstance(source, EmbeddedImage):
        array = np.ascontiguousarray(source.open_array()[source.row])
        return array.tobytes(), Image.fromarray(array), Trait(0)
    if is_nifti(source):
        raise Unreadable("a volume; set data.volume-size, as in [64,64,64]")
    content = read_file(source)
    if is_dicom(content) or source.suffix.lower() in DICOM_SUFFIXES:
        from iff_fcu_app.data.decoding import dicom  # only DICOM files pay for pydicom's import

        array, traits = dicom.picture(content, rules)
        return content, Image.fromarray(array), traits
    return content, *_open(content, rules)


def read_file(path: Path) -> bytes:
    """Return the content of the file at `path`, or raise Unreadable."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Unreadable("over the limit of 512 MiB")
        if not path.is_file():
            raise Unreadable("not a file")
        return path.read_bytes()
    except OSError as error:
        raise Unreadable(error.strerror) from None


def _open(content: bytes, rules: DicomRules) -> tuple[Image.Image, Trait]:
    """Return the picture in a file that is not DICOM as a viewer shows it, in 8 bits, and its traits."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=PILLOW_FORMATS)
        check_size(*image.size)
        tags = dict(getattr(image, "tag_v2", {}))
        if image.format == "TIFF" and _is_stack(image):
            raise Unreadable("a TIFF with several pages; save the page that is meant by itself")
        if image.format == "WEBP" and getattr(image, "is_animated", False):
            raise Unreadable("an animation; save the frame that is meant by itself")
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits
            return Image.fromarray(_deep_levels(image, tags, rules)), Trait.DEEP
        return image.convert("RGB"), Trait(0)
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable.too_large() from None
    except UnidentifiedImageError:
        raise Unreadable(f"not a {FORMATS} image") from None
    except Exception as error:  # Pillow raises many kinds for damaged files
        raise Unreadable(f"damaged ({error})") from None


def _deep_levels(image: Image.Image, tags: dict[int, Any], rules: DicomRules) -> NDArray[np.uint8]:
    """Return the grey levels of an `image` that has 16 or 32 bits, and these TIFF `tags`."""
    values, has_16_bits = np.asarray(image), image.mode.startswith("I;16")
    if not isinstance(rules.value_range, str):
        levels = grey_levels(values, *rules.value_range)
    elif rules.value_range == "full" and has_16_bits:
        levels = grey_levels(values, 0, 2 ** tags.get(BITSPERSAMPLE, [16])[0] - 1)
    else:  # 32-bit values have no agreed white
        levels = min_max(values)
    zero_is_white = has_16_bits and tags.get(PHOTOMETRIC_INTERPRETATION) == 0
    return 255 - levels if zero_is_white else levels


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
