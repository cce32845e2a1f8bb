"""All of a run's randomness derives from (seed, stage, round, site)."""

import hashlib
import json


def derive_seed(seed: int, *place: str | int) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps([seed, *place]).encode()).digest()[:4], "big")
