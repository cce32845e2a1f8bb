"""Knowledge distillation on unlabelled images, at the server."""

import math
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
from iff_fcu_app.ml.training import adam, train


def distil(
    student: Weights,
    teacher: Weights,
    images: Pixels,
    spec: ModelSpec,
    settings: Settings,
    *,
    epochs: int,
    temperature: float,
    learning_rate: float,
    seed: int,
) -> Weights:
    device, size = Device.choose(settings.compute), settings.train.batch_size
    model, frozen = (device.place(build_model(spec, each), spec.channels_last) for each in (student, teacher))
    frozen.eval().requires_grad_(False)

    def loss(model: nn.Module, batch: Tensor, rows: Tensor) -> Tensor:
        learnt, taught = ((device.logits(m, batch) / temperature).log_softmax(1) for m in (model, frozen))
        return temperature**2 * functional.kl_div(learnt, taught, reduction="batchmean", log_target=True)

    torch.manual_seed(seed)
    random, batcher = np.random.default_rng(seed), Batcher(spec, device, size)
    batches = (
        (batcher.augmented(images[rows], settings.train.augment, random), torch.from_numpy(rows))
        for rows in islice(shuffled_rows(len(images), size, random), math.ceil(epochs * len(images) / size))
    )
    train(model, batches, adam(model, settings.train, learning_rate), loss)
    return get_weights(model)
