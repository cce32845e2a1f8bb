"""Classifies image files with a run's current model."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from iff_fcu_app.core.arrays import Pixels
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import typed_path
from iff_fcu_app.core.errors import InputError, JobError, abridged
from iff_fcu_app.core.events import Event
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.plugins import add_import_path
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.tallies import log_probabilities
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.data.cache import RECORD, record_of
from iff_fcu_app.data.dataset import Source
from iff_fcu_app.data.decoding.images import decode_all
from iff_fcu_app.data.files import FORMATS, left_out, walk

Logits = NDArray[np.float32]


class Prediction(BaseModel, frozen=True):
    """The current model's answer for one image.

    Attributes:
        path: The image's file.
        prediction: The most probable class.
        probabilities: Each class's probability, from 0 to 1.
    """

    path: Path
    prediction: str
    probabilities: dict[str, float]


def find_images(paths: Iterable[str | Path], show: Callable[[Event], None]) -> list[Path]:
    """Return the files among `paths` in their order, with each folder replaced by its images.

    A folder's images are sorted, and may lie at any depth. Notes about its other files go to `show`.

    Raises:
        InputError: A path is neither a file nor a folder, or a folder holds no image.
    """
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
    """Return the current model's prediction for each file.

    Args:
        run: The run folder.
        settings: The settings that give the device, the batch size and the folder of a custom model.
        files: The image files.
        show: Is called with each step of progress.

    Raises:
        InputError: The run has no model yet, or some files are unreadable. The error lists those files.
    """
    run.check_has_model()
    spec = run.spec()
    weights = run.current_model()
    run.check_current_model()

    logits, _ = logits_of_files(spec, {"model": weights}, settings, files, show)
    return [
        Prediction(
            path=file,
            prediction=spec.classes[int(np.argmax(row))],
            probabilities=dict(zip(spec.classes, row, strict=True)),
        )
        for file, row in zip(files, np.exp(log_probabilities(logits["model"])).tolist(), strict=True)
    ]


def classifier(spec: ModelSpec, weights: Weights, settings: Settings) -> Callable[[Pixels], Logits]:
    """Return the function that gives a model's logits for decoded images, on the device in `settings`."""
    from iff_fcu_app.ml.batches import Batcher
    from iff_fcu_app.ml.device import Device
    from iff_fcu_app.ml.models import build_model
    from iff_fcu_app.ml.training import infer

    # Always fp32, so that plain PyTorch gives the same probabilities.
    device = Device.choose(settings.compute.model_copy(update={"precision": "fp32"}))
    add_import_path(settings.model.path)
    model = device.place(build_model(spec, weights), spec.channels_last)
    batcher = Batcher(spec, device, settings.train.batch_size)

    def logits_of(images: Pixels) -> Logits:
        with redirect_stdout(sys.stderr):  # a user's model may print
            logits = infer(model, batcher.in_order(images), device)
        if not logits.isfinite().all():
            raise JobError("The model gives NaN or infinite outputs, so it has no answer for these images.")
        return logits.numpy()

    return logits_of


def logits_of_files(
    spec: ModelSpec,
    models: Mapping[str, Weights],
    settings: Settings,
    files: Sequence[Source],
    show: Callable[[Event], None],
) -> tuple[dict[str, Logits], NDArray[Any]]:
    """Return each model's logits for the `files`, and a record of each file like the cache's.

    Raises:
        InputError: Some files are unreadable. The error lists them.
    """
    classifiers = {name: classifier(spec, weights, settings) for name, weights in models.items()}
    logits: dict[str, list[Logits]] = {name: [] for name in models}
    records = np.zeros(len(files), RECORD)
    faults: list[str] = []
    done = 0
    for results in decode_all(files, spec.image_size, spec.dicom):
        pixels = []
        for row, result in enumerate(results, done):
            if isinstance(result, str):  # the reason why the file is unreadable
                faults.append(f"{files[row]}: {result}")
            else:
                pixels.append(result.pixels)
                records[row] = record_of(result)
        if not faults:  # after a fault, decoding goes on only to name the other unreadable files
            for name, logits_of in classifiers.items():
                logits[name].append(logits_of(np.array(pixels)))
        done += len(results)
        show(Event(kind="progress", text="Predicting", done=done, total=len(files)))
    if faults:
        listing = abridged(faults, 50, "\n  ")
        raise InputError(f"Cannot read these images. Restore them, or leave them out:\n  {listing}")
    return {name: np.concatenate(chunks) for name, chunks in logits.items()}, records
