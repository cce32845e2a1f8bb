"""The operator's Ed25519 key, which signs the chain of records and the certificates.

It lies outside every run folder, so that someone who can edit a folder cannot sign for it.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from iff_fcu_app.core.errors import InputError

KEY_VARIABLE = "IFF_FCU_KEY"


def key_file() -> Path:
    """Return the private key's file: ~/.config/iff-fcu/signing.key, unless the environment names one."""
    default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config") / "iff-fcu" / "signing.key"
    return Path(os.environ.get(KEY_VARIABLE) or default).expanduser().absolute()


def private_key() -> Ed25519PrivateKey:
    """Return the operator's key, which is made on first use.

    Raises:
        InputError: The key can be neither read nor made.
    """
    file = key_file()
    try:
        if not file.exists():
            _make_key(file)
        key = forms.load_pem_private_key(file.read_bytes(), None)
    except OSError as error:
        raise InputError(
            f"Cannot use the signing key {file}: {error.strerror}. Name another file in {KEY_VARIABLE}."
        ) from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(
            f"{file} is no Ed25519 key without a passphrase. Restore it, or name another file in "
            f"{KEY_VARIABLE}."
        )
    return key


def own_public_key() -> str | None:
    """Return the operator's public key in hex, or None if this user has none yet."""
    return private_key().public_key().public_bytes_raw().hex() if key_file().exists() else None


def is_signed(content: bytes, signature: bytes, public_key: str) -> bool:
    """Return whether `signature` is that of `content` by the `public_key`, which is in hex."""
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key)).verify(signature, content)
    except (InvalidSignature, ValueError):
        return False
    return True


def as_pem(public_key: str) -> bytes:
    """Return the `public_key`, which is in hex, as the content of a PEM file."""
    key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
    return key.public_bytes(forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo)


def read_public_key(file: Path) -> str:
    """Return the public key in the PEM `file`, in hex, or raise an InputError."""
    try:
        with file.open("rb") as stream:
            key = forms.load_pem_public_key(stream.read(4096).removeprefix(b"\xef\xbb\xbf"))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Name the operator's public key.") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(
            f"{file} is no Ed25519 public key in PEM format. Name the operator's public-key.pem."
        )
    return key.public_bytes_raw().hex()


def key_fingerprint(public_key: str) -> str:
    """Return 32 hex digits, in groups of four, by which people can compare a `public_key`."""
    return hashlib.sha256(bytes.fromhex(public_key)).digest()[:16].hex(" ", 2)


def _make_key(file: Path) -> None:
    content = Ed25519PrivateKey.generate().private_bytes(
        forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
    )
    file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.NamedTemporaryFile(dir=file.parent) as draft, suppress(FileExistsError):
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, file)  # unlike a renaming, this keeps a key that another job has just made
