"""What every reader returns."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# A file, or the pixels of an image that has none.
Source = Path | NDArray[np.uint8]


@dataclass(frozen=True)
class Dataset:
    """One row per image, in an order that depends on the images alone."""

    sources: list[Source]
    labels: NDArray[np.int64]  # positions in `classes`
    groups: NDArray[np.int64] | None  # images of one lesion or patient share a number
    classes: tuple[str, ...]
    notes: tuple[str, ...] = ()  # what the user should be told about the data
