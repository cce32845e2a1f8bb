"""Packs weights into one block of bytes that can be read without a copy. A server holds one per site."""

import json
import math

import numpy as np

from iff_fcu_app.core.weights import Weights

ALIGNMENT = 16  # each array starts at a multiple of this many bytes


def pack(weights: Weights) -> bytes:
    """Return `weights` as a line of JSON with each array's name, dtype and shape, and then the arrays."""
    arrays = {name: np.asarray(array, order="C") for name, array in sorted(weights.items())}
    index = json.dumps([(name, array.dtype.str, array.shape) for name, array in arrays.items()]).encode()
    chunks = [np.frombuffer(index + b"\n", np.uint8)]
    chunks += [array.ravel().view(np.uint8) for array in arrays.values()]
    padded: list[memoryview | bytes] = []
    for chunk in chunks:
        padded += [chunk.data, bytes(_padding(len(chunk)))]
    return b"".join(padded)


def view(block: bytes) -> Weights:
    """Return the weights that are packed in `block`, as read-only arrays that are sorted by name.

    Raises:
        ValueError: The block was not made by `pack`. Some such blocks raise a TypeError instead.
    """
    weights = {}
    end = block.index(b"\n") + 1
    for name, dtype, shape in json.loads(block[:end]):
        start = end + _padding(end)
        weights[name] = np.frombuffer(block, dtype, math.prod(shape), start).reshape(shape)
        end = start + weights[name].nbytes
    return weights


def _padding(length: int) -> int:
    """Return the number of bytes from `length` up to a multiple of ALIGNMENT."""
    return -length % ALIGNMENT
