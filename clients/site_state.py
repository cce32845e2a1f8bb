"""Encrypts what a client keeps between calls, so that it can travel with the messages and the checkpoints.

A site then stores nothing, and a retry, a restart or a resumed job finds exactly the state that it needs.
"""

import hashlib
import os
from typing import Any

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from iff_fcu_app.core import state
from iff_fcu_app.core.errors import InputError

NONCE_BYTES = 12
MAX_BYTES = 2**30


def encrypt(values: dict[str, Any], secret: bytes) -> bytes:
    """Return `values` as bytes that only a site with this `secret` can read."""
    try:
        plain = state.dump(values)
    except state.UnsavableError as error:
        raise InputError(
            f"site_state has a value that cannot be kept ({error}). Keep {state.KINDS}."
        ) from None
    if len(plain) > MAX_BYTES:
        raise InputError("site_state is over the limit of 1 GiB. Keep less.")
    nonce = os.urandom(NONCE_BYTES)
    return nonce + _cipher(secret).encrypt(nonce, plain, None)


def decrypt(data: bytes, secret: bytes) -> dict[str, Any]:
    """Return the values that `encrypt` has turned into `data` with the same `secret`."""
    values: dict[str, Any] = state.load(_cipher(secret).decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], None))
    return values


def _cipher(secret: bytes) -> AESGCM:
    return AESGCM(hashlib.sha256(b"state" + secret).digest())
