"""A site's images, decoded once into a memory-mapped uint8 array."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from iff_fcu_app.data.dataset import Source
from iff_fcu_app.data.images import load
from iff_fcu_app.errors import InputError, abridged

CACHE_VARIABLE = "IFF_FCU_CACHE"
DECODER_VERSION = 1  # raise it when images.py gives other pixels
CHUNK = 128


class UnreadableImages(InputError):
    def __init__(self, faults: list[str]) -> None:
        self.faults = faults
        listing = abridged(faults, 20, "\n  ")
        super().__init__(
            f"Cannot read these images. Restore them or, for a new run, remove their rows:\n  {listing}"
        )


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "iff-fcu"
    return Path(os.environ.get(CACHE_VARIABLE) or default).expanduser().absolute()


def cached_images(
    sources: Sequence[Source], size: int, on_decoded: Callable[[int], None]
) -> tuple[NDArray[np.uint8], str]:
    """Return the images as (n, size, size, 3), and a digest of the files' contents."""
    root = cache_folder()
    entry = root / _key(sources, size)
    shape = (len(sources), size, size, 3)
    if not _is_whole(entry, shape):
        try:
            root.mkdir(parents=True, exist_ok=True, mode=0o700)
            with FileLock(entry.with_suffix(".lock"), timeout=6 * 3600):
                if not _is_whole(entry, shape):
                    _decode_into(entry, sources, size, on_decoded)
        except OSError as error:
            raise InputError(
                f"Cannot write the image cache in {root}: {error.strerror}. "
                f"Make room there, or name another folder in {CACHE_VARIABLE}."
            ) from None
    images = np.memmap(entry / "images.u8", dtype=np.uint8, mode="r", shape=shape)
    return images, (entry / "sha256").read_text()


def _key(sources: Sequence[Source], size: int) -> str:
    key = hashlib.sha256(f"{DECODER_VERSION} {size}".encode())
    for source in sources:
        if not isinstance(source, Path):
            key.update(source.tobytes())
        elif source.is_file():
            stat = source.stat()
            key.update(os.fsencode(f"{source}\0{stat.st_size} {stat.st_mtime_ns}\0"))
        else:
            key.update(b"missing")  # decoding then reports it, with every other bad file
    return key.hexdigest()[:32]


def _is_whole(entry: Path, shape: tuple[int, ...]) -> bool:
    images = entry / "images.u8"
    return (entry / "sha256").exists() and images.exists() and images.stat().st_size == np.prod(shape)


def _decode_into(
    entry: Path, sources: Sequence[Source], size: int, on_decoded: Callable[[int], None]
) -> None:
    def decode(source: Source) -> tuple[bytes, bytes] | InputError:
        try:
            pixels, content = load(source, size)
        except InputError as error:
            return error
        return pixels.tobytes(), hashlib.sha256(content).digest()

    partial = entry.with_suffix(".partial")
    partial.mkdir(exist_ok=True, mode=0o700)
    digest, faults = hashlib.sha256(), []
    try:
        # Pillow releases the interpreter lock. Chunks bound the images that wait to be written.
        with (partial / "images.u8").open("wb") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
            for start in range(0, len(sources), CHUNK):
                chunk = sources[start : start + CHUNK]
                for result in pool.map(decode, chunk):
                    if isinstance(result, InputError):
                        faults.append(str(result))
                    else:
                        file.write(result[0])
                        digest.update(result[1])
                on_decoded(len(chunk))
        if faults:
            raise UnreadableImages(faults)
        (partial / "sha256").write_text(digest.hexdigest())
        shutil.rmtree(entry, ignore_errors=True)
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
