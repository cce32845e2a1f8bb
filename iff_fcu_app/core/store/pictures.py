"""The fingerprints of the sites' pictures, by which the server keeps a removed picture out of every site.

The server has them from the start, since a site may be gone by the time that it is removed.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.store.files import reading, write_bytes


class Pictures:
    """Files of fingerprints, each of which is named after its SHA-256.

    Args:
        folder: Where the files lie.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, fingerprints: str) -> str:
        """Store `fingerprints`, which are in hex, and return their file's digest."""
        content = bytes.fromhex(fingerprints)
        digest = hashlib.sha256(content).hexdigest()
        write_bytes(self.folder / digest, content)
        return digest

    def read(self, digests: Iterable[str]) -> NDArray[np.uint64]:
        """Return the fingerprints in the files with these `digests`, after checking those."""
        contents = []
        for digest in digests:
            with reading(self.folder / digest):
                contents.append((self.folder / digest).read_bytes())
                if hashlib.sha256(contents[-1]).hexdigest() != digest:
                    raise ValueError  # `reading` reports the file as damaged
        return np.frombuffer(b"".join(contents), "<u8")
