"""Classifies image files with a run's current model."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from iff_fcu_app.config import Settings
from iff_fcu_app.config_io import typed_path
from iff_fcu_app.core.events import Event
from iff_fcu_app.core.store import RunFolder
from iff_fcu_app.data.images import is_image_file, load
from iff_fcu_app.errors import InputError, abridged


class Prediction(BaseModel, frozen=True):
    path: Path
    prediction: str
    probabilities: dict[str, float]  # by class, from 0 to 1


def find_images(paths: Iterable[str | Path], show: Callable[[Event], None]) -> list[Path]:
    """The files in the order given, and each folder's images at any depth, sorted."""
    files = []
    for path in map(typed_path, paths):
        if path.is_dir():
            visible = (e for e in path.rglob("*") if not any(p[0] == "." for p in e.relative_to(path).parts))
            entries = sorted(entry for entry in visible if entry.is_symlink() or not entry.is_dir())
            if not (images := list(filter(is_image_file, entries))):
                raise InputError(f"{path} holds no JPEG or PNG file. Name images, or a folder that has some.")
            if others := [entry for entry in entries if not is_image_file(entry)]:
                show(
                    Event(kind="note", text=f"Left out, not being JPEG or PNG files: {abridged(others, 5)}.")
                )
            files += images
        elif path.is_file():
            files.append(path)
        else:
            raise InputError(
                f"{path} is neither a file nor a folder. Name images, or a folder that has some."
            )
    return files


def classify(
    run: RunFolder, settings: Settings, files: list[Path], show: Callable[[Event], None]
) -> list[Prediction]:
    if not run.origin.finished and not run.requests():
        raise InputError(f"{run.path} has no model yet. Repeat its `iff-fcu train` command first.")
    spec, weights = run.spec(), run.current_model()

    from iff_fcu_app.core.batches import Batcher
    from iff_fcu_app.core.device import Device
    from iff_fcu_app.core.models import build_model
    from iff_fcu_app.core.training import infer

    # Always fp32, so that plain PyTorch gives the same probabilities.
    device = Device.choose(settings.compute.model_copy(update={"precision": "fp32"}))
    model, batcher = (
        device.place(build_model(spec, weights)),
        Batcher(spec, device, settings.train.batch_size),
    )
    faults: list[str] = []

    def decode(file: Path) -> NDArray[np.uint8] | None:
        try:
            return load(file, spec.image_size)[0]
        except InputError as error:
            faults.append(str(error))
            return None

    probabilities = []
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(files), batcher.batch_size):
            images = list(pool.map(decode, files[start : start + batcher.batch_size]))
            if not faults:  # after a fault, go on only to name the others
                probabilities += infer(model, batcher.in_order(np.array(images)), device).softmax(1).tolist()
            show(Event(kind="progress", text="Predicting", done=start + len(images), total=len(files)))
    if faults:
        listing = abridged(sorted(faults), 20, "\n  ")
        raise InputError(f"Cannot read these images. Restore them, or leave them out:\n  {listing}")
    return [
        Prediction(
            path=file,
            prediction=spec.classes[int(np.argmax(row))],
            probabilities=dict(zip(spec.classes, row, strict=True)),
        )
        for file, row in zip(files, probabilities, strict=True)
    ]
