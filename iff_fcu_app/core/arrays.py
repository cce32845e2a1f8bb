"""Type names for the arrays that hold a site's images and targets, and what is counted of them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # (n, size, size, 3), or (n, x, y, z, channels) for volumes
Rows = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Targets = NDArray[Any]  # what some images are to be answered with, in the form that their task gives it
Stats = NDArray[np.int64]  # a row of counts for each class, which add up over images and sites
