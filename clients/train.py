"""Local training. A subclass replaces the loss or the optimiser."""

import json
from functools import cached_property
from itertools import islice

import torch
from flwr.common import NDArrays
from torch import Tensor, nn
from torch.nn import functional

from clients.site import SiteClient
from iff_fcu_app.core.messages import MODEL, Scalars
from iff_fcu_app.ml.training import adam, train


class TrainClient(SiteClient):
    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        model, metrics = self.load(parameters), Scalars()
        if config.get("validate"):  # scoring the incoming model here saves an exchange in every round
            metrics["validation"] = json.dumps(self.confusion(model, self.site.splits["validation"]))
        batches = islice(self.batches(self.settings.train.augment, self.seeded(config)), int(config["steps"]))
        metrics["loss"] = train(
            model, batches, self.optimiser(model, float(config["learning-rate"])), self.loss
        )
        return self.dump(model), len(self.site.train), metrics

    def loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(model, images), labels)

    def optimiser(self, model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        return adam(model, self.settings.train, learning_rate)

    def logits(self, model: nn.Module, images: Tensor) -> Tensor:
        return self.device.logits(model, images)

    @cached_property
    def teacher(self) -> nn.Module:
        """Frozen, in eval mode: the model that the server sent as the teacher, or else the one to train."""
        return self.load(self.arrays.get("teacher") or self.arrays[MODEL]).eval().requires_grad_(False)
