"""Classifies image files with a run's current model."""

import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import typed_path
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.events import Event
from iff_fcu_app.core.plugins import add_import_path
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.decoding.images import decode_all
from iff_fcu_app.data.files import FORMATS, left_out, walk


class Prediction(BaseModel, frozen=True):
    path: Path
    prediction: str
    probabilities: dict[str, float]  # by class, from 0 to 1


def find_images(paths: Iterable[str | Path], show: Callable[[Event], None]) -> list[Path]:
    """The files in the order given, and each folder's images at any depth, sorted."""
    files = []
    for path in map(typed_path, paths):
        if path.is_dir():
            images, others = walk(path)
            if not images:
                raise InputError(f"{path} holds no {FORMATS} file. Name images, or a folder that has some.")
            for note in left_out(others, f"not being {FORMATS} files"):
                show(Event(kind="note", text=note))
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

    from iff_fcu_app.ml.batches import Batcher
    from iff_fcu_app.ml.device import Device
    from iff_fcu_app.ml.models import build_model
    from iff_fcu_app.ml.training import infer

    # Always fp32, so that plain PyTorch gives the same probabilities.
    device = Device.choose(settings.compute.model_copy(update={"precision": "fp32"}))
    add_import_path(settings.model.path)
    model = device.place(build_model(spec, weights), spec.channels_last)
    batcher = Batcher(spec, device, settings.train.batch_size)

    probabilities, faults, done = [], list[str](), 0
    for results in decode_all(files, spec.image_size, spec.dicom):
        faults += [f"{files[row]}: {each}" for row, each in enumerate(results, done) if isinstance(each, str)]
        if not faults:  # after a fault, go on only to name the others
            images = np.array([each.pixels for each in results if not isinstance(each, str)])
            with redirect_stdout(sys.stderr):  # a user's model may print
                probabilities += infer(model, batcher.in_order(images), device).softmax(1).tolist()
        done += len(results)
        show(Event(kind="progress", text="Predicting", done=done, total=len(files)))
    if faults:
        listing = abridged(faults, 50, "\n  ")
        raise InputError(f"Cannot read these images. Restore them, or leave them out:\n  {listing}")
    return [
        Prediction(
            path=file,
            prediction=spec.classes[int(np.argmax(row))],
            probabilities=dict(zip(spec.classes, row, strict=True)),
        )
        for file, row in zip(files, probabilities, strict=True)
    ]
