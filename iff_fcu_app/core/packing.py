"""Weights as one block of bytes, which can be read where it lies. A server holds one for each site."""

import json
import math

import numpy as np

from iff_fcu_app.core.weights import Weights

ALIGNMENT = 16


def pack(weights: Weights) -> bytes:
    """A line of JSON with each array's name, dtype and shape, and then the arrays."""
    arrays = {name: np.asarray(array, order="C") for name, array in sorted(weights.items())}
    index = json.dumps([(name, array.dtype.str, array.shape) for name, array in arrays.items()]).encode()
    parts = [np.frombuffer(index + b"\n", np.uint8), *(a.ravel().view(np.uint8) for a in arrays.values())]
    return b"".join(each for part in parts for each in (part.data, bytes(-len(part) % ALIGNMENT)))


def view(block: bytes) -> Weights:
    """Read-only, and sorted by name. Raises ValueError or TypeError if `block` is anything else."""
    weights, end = {}, block.index(b"\n") + 1
    for name, dtype, shape in json.loads(block[:end]):
        start = end + -end % ALIGNMENT
        weights[name] = np.frombuffer(block, dtype, math.prod(shape), start).reshape(shape)
        end = start + weights[name].nbytes
    return weights
