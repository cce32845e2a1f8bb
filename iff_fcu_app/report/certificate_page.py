"""Writes a certificate as one signed page, and checks such a page against a public key.

The page's last line holds the Ed25519 signature of all the bytes before it.
"""

import base64
import re
from pathlib import Path

from iff_fcu_app import __version__
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store import signing
from iff_fcu_app.core.store.files import now, write_bytes
from iff_fcu_app.report.certificate import Certificate
from iff_fcu_app.report.certificate_template import TEMPLATE

MAX_BYTES = 2**24
SIGNATURE = re.compile(rb"<!-- iff-fcu signature: ([A-Za-z0-9+/]{86}==) -->\n?")
# The tests that an audit can make, in plain words, each with the names of its checks.
TESTS = {
    "Whether the model is surer of these images than of unseen ones (membership inference)": (
        "membership",
        "calibrated-membership",
        "most-exposed",
    ),
    "Whether the model still knows faint secret marks that the hospital put into the images": (
        "noise",
        "twins",
    ),
    "Whether the model still reacts to a secret pattern that the hospital taught it": (
        "marker",
        "marker-margin",
    ),
    "Whether the model treats the images as a model does that never saw them": ("divergence", "similarity"),
}


def write_certificate(certificate: Certificate, path: Path) -> None:
    """Write the page for `certificate` to `path`, signed with the operator's key."""
    import jinja2

    key = signing.private_key()
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(TEMPLATE).render(
        it=certificate,
        issued=now(),
        version=__version__,
        key=signing.key_fingerprint(key.public_key().public_bytes_raw().hex()),
        tried=[text for text, checks in TESTS.items() if certificate.tried.intersection(checks)],
        not_tried=[text for text, checks in TESTS.items() if not certificate.tried.intersection(checks)],
    )
    content = page.encode() + b"\n"
    write_bytes(path, content + b"<!-- iff-fcu signature: " + base64.b64encode(key.sign(content)) + b" -->\n")


def certificate_fault(path: Path, public_key: str) -> str | None:
    """Return why the page at `path` is not a certificate that `public_key` has signed, or None if it is.

    Raises:
        InputError: The file cannot be read.
    """
    try:
        with path.open("rb") as file:
            lines = file.read(MAX_BYTES).splitlines(keepends=True)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    signature = SIGNATURE.fullmatch(lines[-1]) if lines else None
    if not signature:
        return (
            "The file does not end in a certificate's signature. A browser's 'Save as' changes a page, so "
            "use the file as it was issued."
        )
    if not signing.is_signed(b"".join(lines[:-1]), base64.b64decode(signature[1]), public_key):
        return (
            f"The page has been changed, or was not signed by the key {signing.key_fingerprint(public_key)}."
        )
    return None
