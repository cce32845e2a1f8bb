"""Knowledge distillation on unlabelled images, at the server."""

import math
from collections.abc import Callable
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from iff_fcu_app.core.arrays import Pixels
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.ml.batches import Batcher, shuffled_rows
from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.models import build_model, get_weights
from iff_fcu_app.ml.training import train


def distil(
    student: Weights,
    teacher: Weights,
    images: Pixels,
    spec: ModelSpec,
    settings: Settings,
    *,
    epochs: int,
    temperature: float,
    optimiser: Callable[[nn.Module], torch.optim.Optimizer],
    seed: int,
) -> Weights:
    """Train a student to answer as a teacher does, and return the student's new weights.

    Args:
        student: The weights to start from.
        teacher: The weights of the model to imitate.
        images: The unlabelled images to train on.
        spec: The architecture of both models.
        settings: Gives the device, the batch size and the augmentations.
        epochs: The number of passes over the images.
        temperature: Softens both models' answers, by dividing their logits.
        optimiser: Returns the optimiser for the student.
        seed: Decides the batches, the augmentations and the dropout.
    """
    compute = settings.compute
    if compute.device == "cuda":  # that is about the sites, and the server need not have a GPU
        compute = compute.model_copy(update={"device": "auto"})
    device = Device.choose(compute, volumes=bool(spec.volume_size))
    student_model = device.place(build_model(spec, student), spec.channels_last)
    teacher_model = device.place(build_model(spec, teacher), spec.channels_last)
    teacher_model.eval().requires_grad_(False)

    def loss(model: nn.Module, batch: Tensor, _rows: Tensor) -> Tensor:
        learnt = (device.logits(model, batch) / temperature).log_softmax(1)
        taught = (device.logits(teacher_model, batch) / temperature).log_softmax(1)
        return temperature**2 * functional.kl_div(learnt, taught, reduction="batchmean", log_target=True)

    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    batch_size = settings.train.batch_size
    batcher = Batcher(spec, device, batch_size)
    steps = math.ceil(epochs * len(images) / batch_size)
    # `train` expects labels, and these images have none, so their rows stand in.
    batches = (
        (batcher.augmented(images[rows], settings.train.augment, random), torch.from_numpy(rows))
        for rows in islice(shuffled_rows(len(images), batch_size, random), steps)
    )
    train(student_model, batches, optimiser(student_model), loss)
    return get_weights(student_model)
