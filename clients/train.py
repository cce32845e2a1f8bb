"""A site's local training, which a subclass can give another loss or optimiser."""

import json
from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from types import SimpleNamespace
from typing import Any, Self

import torch
from flwr.common import NDArrays
from torch import Tensor, nn
from torch.nn import functional

from clients.site import SiteClient
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.messages import MODEL, Scalars
from iff_fcu_app.ml.training import adam, train


class TrainClient(SiteClient):
    """Trains the model that the server sends on this site's training images.

    In a subclass, override `loss` or `optimiser`. You can use `logits`, `teacher`, `options` and `settings`.
    Those members are public, and docs/extending.md describes them. All others are internal. The site builds
    the client itself, with the arguments of `SiteClient`.

    Example:
        class SmoothedClient(TrainClient):
            def loss(self, model, images, labels):
                return functional.cross_entropy(self.logits(model, images), labels, label_smoothing=0.1)

        class Smoothed(FedAvg):
            client = SmoothedClient
    """

    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        """Train, and return the new model, the number of training images, and the metrics.

        Args:
            parameters: The model to start from.
            config: Has the `seed`, the `steps` and the `learning-rate`. With `validate`, the metrics have the
                incoming model's `validation` confusion matrix beside the mean `loss`. With `relabel`, the
                teacher's answers take the place of the true labels.
        """
        model = self.load(parameters)
        metrics: Scalars = {}
        if config.get("validate"):  # scoring the incoming model here saves an exchange in every round
            metrics["validation"] = json.dumps(self.confusion(model, self.site.splits["validation"]))
        random = self.seeded(config)
        batches: Iterable[tuple[Tensor, Tensor]]
        batches = islice(self.batches(self.settings.train.augment, random), int(config["steps"]))
        if config.get("relabel"):
            batches = ((images, self.logits(self.teacher, images).argmax(1)) for images, _ in batches)
        optimiser = self.optimiser(model, float(config["learning-rate"]))
        metrics["loss"] = train(model, batches, optimiser, self.loss)
        return self.dump(model), len(self.site.train), metrics

    def loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of one batch, as a scalar. By default, that is the cross-entropy.

        Args:
            model: The model that is being trained.
            images: The augmented and normalised images, in the shape (n, 3, size, size).
            labels: The number of each image's class.
        """
        return functional.cross_entropy(self.logits(model, images), labels)

    def optimiser(self, model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        """Return a new optimiser for `model` at `learning_rate`. By default, that is the training's Adam."""
        return adam(model, self.settings.train, learning_rate)

    @classmethod
    def without_site(cls, settings: Settings, options: dict[str, Any]) -> Self:
        """Return a client with only `settings` and `options`, so that the server can use its optimiser."""
        client = cls.__new__(cls)
        client.settings = settings
        client.options = SimpleNamespace(**options)
        return client

    def logits(self, model: nn.Module, images: Tensor) -> Tensor:
        """Run `model` on `images` in the run's precision, and return the logits in fp32."""
        return self.device.logits(model, images)

    @cached_property
    def teacher(self) -> nn.Module:
        """A frozen model in eval mode.

        It has the `teacher` weights that were given to `Method.fit`, or else those that the site starts from.
        """
        weights = self.arrays.get("teacher") or self.arrays[MODEL]
        return self.load(weights).eval().requires_grad_(False)
