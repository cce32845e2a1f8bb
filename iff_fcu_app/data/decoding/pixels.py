"""What the decoders share: the limit on size, scaling to 8 bits, and what they notice on the way."""

from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_PIXELS = 80_000_000
MAX_VOXELS = 2**29


class Trait(IntFlag):
    """What the decoder has noticed about one image. The cache stores these in one byte.

    Attributes:
        REPAIRED: It held signed values that were declared unsigned, and has been repaired.
        MISLABELLED: It seems to hold such values, and has not been repaired.
        CT: The CT window was applied to it.
        OTHER_WINDOW: Its own window is far from that one.
        DISPUTED_SHAPE: Two of its tags disagree on whether it is inverted.
        DEEP: It is no DICOM file, and has 16 or 32 bits.
        FLAT: Its decoded picture has next to no contrast.
        TWO_TONE: That picture has just two colours, as a mask has.
    """

    REPAIRED = auto()
    MISLABELLED = auto()
    CT = auto()
    OTHER_WINDOW = auto()
    DISPUTED_SHAPE = auto()
    DEEP = auto()
    FLAT = auto()
    TWO_TONE = auto()


@dataclass(frozen=True)
class Decoded:
    """One decoded image or volume.

    Attributes:
        pixels: The resized picture, with its channels last.
        content: A digest of the file. With a target, its second half covers that too.
        picture: A digest of the full-size picture, whatever its format. It is empty if the picture is all
            black.
        traits: What the decoder has noticed.
        frame: The full-size picture's width and height, or a volume's `Frame`.
        target: The image's target, if it has an annotation.
    """

    pixels: NDArray[np.uint8]
    content: bytes
    picture: bytes
    traits: Trait
    frame: Any
    target: NDArray[Any] | None = None


class Unreadable(Exception):
    """One image cannot be read. The caller adds the file's name, and reports all such faults together."""

    @classmethod
    def too_large(cls) -> "Unreadable":
        """Return the error for a picture that has too many pixels."""
        return cls(f"over the limit of {MAX_PIXELS:,} pixels; save it smaller")


def check_size(width: int, height: int) -> None:
    """Raise Unreadable if a picture of `width` by `height` pixels is over the limit."""
    if width * height > MAX_PIXELS:
        raise Unreadable.too_large()


def check_voxels(count: int) -> None:
    """Raise Unreadable if a volume with this `count` of voxels is over the limit."""
    if count > MAX_VOXELS:
        raise Unreadable(f"over the limit of {MAX_VOXELS:,} voxels; save it smaller")


def grey_levels(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    """Scale `values` to 8 bits, so that `black` becomes 0 and `white` becomes 255, and clip the rest."""
    levels = values.astype(np.float32)
    if not np.isfinite(levels).all():
        raise Unreadable("it has NaN or infinite pixels")
    levels -= black
    levels *= 255 / ((white - black) or 1)
    np.rint(levels.clip(0, 255, out=levels), out=levels)
    return levels.astype(np.uint8)


def min_max(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale `values` to 8 bits, so that the lowest becomes 0 and the highest becomes 255."""
    return grey_levels(values, float(values.min()), float(values.max()))
