"""Turns arrays into bytes that can be read without a copy: one by one, or a whole model in one block."""

import io
import json
import math
from functools import lru_cache

import numpy as np
from numpy.lib import format as npy

from iff_fcu_app.core.weights import Weights

ALIGNMENT = 16  # each array starts at a multiple of this many bytes


@lru_cache(maxsize=4096)
def npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """Return what `numpy.save` writes before an array of this `dtype` and `shape`.

    To write and parse this for each array of each message would take longer than to copy the arrays.
    """
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    return header.getvalue()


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
