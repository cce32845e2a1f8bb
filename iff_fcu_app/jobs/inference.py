"""Runs a run's models on images on this machine, for `predict`, `evaluate` and `export`."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Pixels
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, JobError, abridged
from iff_fcu_app.core.events import Event, Show
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.plugins import add_import_path
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.data.dataset import Sample
from iff_fcu_app.data.decoding.decoder import Decoder
from iff_fcu_app.data.decoding.pixels import Decoded

# A model's outputs for some images, and the task's predictions from those.
Outputs = tuple[NDArray[np.float32], NDArray[Any]]


def predictor(spec: ModelSpec, weights: Weights, settings: Settings) -> Callable[[Pixels], Outputs]:
    """Return the function that runs a model on decoded images, on the device in `settings`."""
    import torch

    from iff_fcu_app.ml.batches import Batcher
    from iff_fcu_app.ml.device import Device
    from iff_fcu_app.ml.models import build_model
    from iff_fcu_app.ml.tasks.objective import objective_class
    from iff_fcu_app.ml.training import infer

    # Always fp32, so that plain PyTorch gives the same probabilities.
    device = Device.choose(settings.compute.model_copy(update={"precision": "fp32"}))
    add_import_path(settings.model.path)
    objective = objective_class(find_task(settings.data.task))(spec)
    model = device.place(build_model(spec, weights), spec.channels_last)
    batcher = Batcher(spec, device, settings.train.batch_size)

    def run(images: Pixels) -> Outputs:
        with redirect_stdout(sys.stderr):  # a user's model may print
            outputs = torch.cat(list(infer(model, batcher.in_order(images), device)))
        if not outputs.isfinite().all():
            raise JobError("The model gives NaN or infinite outputs, so it has no answer for these images.")
        return outputs.numpy(), objective.predict(outputs).numpy()

    return run


def run_on_files(
    spec: ModelSpec, models: Mapping[str, Weights], settings: Settings, samples: Sequence[Sample], show: Show
) -> Iterator[tuple[list[Decoded], dict[str, Outputs]]]:
    """Yield the decoded `samples` a few at a time, with each model's outputs for them.

    Raises:
        InputError: Some files are unreadable. The error lists them.
    """
    predictors = {name: predictor(spec, weights, settings) for name, weights in models.items()}
    faults: list[str] = []
    done = 0
    for results in Decoder(settings.data, spec.classes).decode_all(samples):
        faults += [
            f"{samples[row].source}: {each}"
            for row, each in enumerate(results, done)
            if isinstance(each, str)
        ]
        if not faults:  # after a fault, decoding goes on only to name the other unreadable files
            images = [each for each in results if not isinstance(each, str)]
            pixels = np.array([image.pixels for image in images])
            yield images, {name: run(pixels) for name, run in predictors.items()}
        done += len(results)
        show(Event(kind="progress", text="Predicting", done=done, total=len(samples)))
    if faults:
        listing = abridged(faults, 50, "\n  ")
        raise InputError(f"Cannot read these images. Restore them, or leave them out:\n  {listing}")
