"""Names for the arrays that hold a site's images."""

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # (n, size, size, 3)
Rows = NDArray[np.int64]
