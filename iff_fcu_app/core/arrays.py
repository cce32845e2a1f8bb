"""Type names for the arrays that hold a site's images, and for positions in them."""

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # (n, size, size, 3)
Rows = NDArray[np.int64]
