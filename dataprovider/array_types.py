"""Names for the kinds of NumPy array that the whole package passes around."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool_]
Rows = NDArray[np.int64]
"""Numbers of rows, and other counts and offsets."""
Kind = tuple[np.dtype[Any], tuple[int, ...]]
"""The type and the shape of an array."""
Bounds = tuple[int, int]
"""The lowest address of some memory, and the one after its highest."""
