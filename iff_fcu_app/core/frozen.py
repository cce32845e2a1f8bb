"""Tells the head of a model with a frozen backbone from its other weights, which no site's data changes."""

import hashlib

from iff_fcu_app.core.weights import Weights

WEIGHT, BIAS = HEAD = ("head.weight", "head.bias")
PROJECTION = "projection"


def head_of(weights: Weights) -> Weights:
    """Return the arrays of the linear head in `weights`."""
    return {name: weights[name] for name in HEAD}


def frozen_part(weights: Weights) -> Weights:
    """Return all arrays of `weights` except the head's. The result is empty if only the head is there."""
    return {name: array for name, array in weights.items() if name not in HEAD}


def frozen_digest(weights: Weights) -> str:
    """Return the SHA-256 of the frozen part of `weights`. Runs hold it, so its recipe must never change."""
    digest = hashlib.sha256()
    for name, array in sorted(frozen_part(weights).items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.ravel().data)
    return digest.hexdigest()


def sums_source(data_digest: str, backbone_digest: str | None) -> bytes:
    """Return the stamp that ties a site's sums to its data and to the frozen weights, given their digests."""
    return hashlib.sha256(f"{data_digest} {backbone_digest}".encode()).digest()
