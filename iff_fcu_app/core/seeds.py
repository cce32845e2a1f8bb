"""Derives all of a run's randomness from its seed, the stage of the work, the round and the site."""

import hashlib
import json


def derive_seed(seed: int, *place: str | int) -> int:
    """Return a 32-bit seed for one use of randomness.

    Args:
        seed: The run's seed.
        *place: What tells this use from all others, such as a stage's label, a round and a site's name.
    """
    return int.from_bytes(hashlib.sha256(json.dumps([seed, *place]).encode()).digest()[:4], "big")


def short_hash(*parts: object) -> str:
    """Return twelve hex digits that depend on all the `parts`, to name a folder or a table after them."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
