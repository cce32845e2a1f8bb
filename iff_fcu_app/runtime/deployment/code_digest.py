"""The digest by which a site approves the code that the server sends.

A site's executor loads this file by its path, so it must import nothing of ours.
"""

import hashlib
import io
import json
import tomllib
import zipfile
from collections.abc import Mapping

# Nothing in these runs. The project's file only names the components, which the digest covers.
NOT_CODE = ("pyproject.toml", "LICENSE", ".info/CONTENT")


def code_digest(files: Mapping[str, bytes], components: Mapping[str, str]) -> str:
    """Return the SHA-256 of an app with these `files`, by their paths, and these entry points."""
    listing = {
        name: hashlib.sha256(content).hexdigest() for name, content in files.items() if name not in NOT_CODE
    }
    return hashlib.sha256(json.dumps([listing, components], sort_keys=True).encode()).hexdigest()


def bundle_digest(bundle: bytes) -> str:
    """Return the `code_digest` of the app in one of Flower's bundles."""
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    return code_digest(
        files, tomllib.loads(files["pyproject.toml"].decode())["tool"]["flwr"]["app"]["components"]
    )
