"""A site's local training, which a subclass can give another loss or optimiser."""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from flwr.common import NDArrays
from torch import Tensor, nn

from clients.extensible import ExtensibleClient
from clients.site import SiteClient
from iff_fcu_app.core.arrays import Rows
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import MODEL, RETAIN, TEACHER, Scalars
from iff_fcu_app.ml.augment import Move
from iff_fcu_app.ml.batches import shuffled_rows
from iff_fcu_app.ml.device import to_device
from iff_fcu_app.ml.training import adam, sgd, train


class TrainClient(ExtensibleClient):
    """Trains the model that the server sends on this site's training images.

    In a subclass, override `loss`, `optimiser`, `measure` or `fit`. You can use `logits`, `teacher`,
    `retain_batch`, `one_epoch`, `config`, `arrays`, `site_state`, `to_server`, `options` and `settings`.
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
                incoming model's `validation` stats beside the mean `loss`. With `relabel`, the
                teacher's answers take the place of the true labels. With `proximal-mu`, the loss has
                FedProx's term.
        """
        model = self.load(parameters)
        metrics: Scalars = {}
        if config.get("validate"):  # scoring the incoming model here saves an exchange in every round
            metrics["validation"] = json.dumps(self.stats(model, self.site.splits["validation"]).tolist())
        random = self.seeded(config)
        batches: Iterable[tuple[Tensor, Tensor]]
        batches = islice(self.batches(self.settings.train.augment, random), int(config["steps"]))
        if config.get("relabel"):
            batches = ((images, self.logits(self.teacher, images).argmax(1)) for images, _ in batches)
        optimiser = self.optimiser(model, float(config["learning-rate"]))
        loss = self._proximal_loss if config.get("proximal-mu") else self.loss
        metrics["loss"] = train(model, batches, optimiser, loss)
        return self.dump(model), len(self.site.train), metrics

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """Score the model `parameters` as every client does or, if `config` says `measure`, measure it."""
        if not config.get("measure"):
            return super().evaluate(parameters, config)
        model = self.load(parameters).eval()
        self.seeded(config)
        values = self.measure(model)
        if not isinstance(values, dict):
            raise InputError(f"{type(self).__name__}.measure must return a dictionary of numbers and arrays.")
        return 0.0, len(self.site.train), values

    def measure(self, model: nn.Module) -> dict[str, Any]:
        """Return the numbers and arrays that `Method.ask` is to get for `model`, which is in eval mode."""
        raise InputError(f"The method asks {type(self).__name__} to measure. Give that class a measure().")

    def loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of one batch, as a scalar. By default, that is the task's.

        Args:
            model: The model that is being trained.
            images: The augmented and normalised images, in the shape (n, channels, *sides).
            labels: Each image's target. In classification, that is the number of its class.
        """
        return self.objective.loss(self.logits(model, images), labels)

    def optimiser(self, model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        """Return a new optimiser for `model` at `learning_rate`. By default, that is `train.optimiser`."""
        if self.settings.train.optimiser == "sgd":
            return sgd(model, self.settings.train, learning_rate)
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
        weights = self.arrays.get(TEACHER) or self.arrays[MODEL]
        return self.load(weights).eval().requires_grad_(False)

    def one_epoch(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each of the site's training images once, in batches with their labels, and not augmented."""
        size, batch_size = len(self.site.train), self.settings.train.batch_size
        for start in range(0, size, batch_size):
            rows = np.arange(start, min(start + batch_size, size))
            images = self.batch_of(rows, (), self._retain_random)
            yield images, to_device(torch.from_numpy(self.targets_as_trained(rows)), images.device)

    def retain_batch(self) -> tuple[Tensor, Tensor]:
        """Return the next augmented batch of images that stay in the model, with their labels.

        If a part leaves, they are the rest of its site. If a whole site leaves, they are brokered from the
        remaining sites, for which the method's `needs` must have "retain-data".
        """
        images, labels = next(self._retain_batches)
        return images, to_device(labels, images.device)

    @cached_property
    def _retain_random(self) -> np.random.Generator:
        return np.random.default_rng([int(self._config["seed"]), 1])

    @cached_property
    def _retain_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        augment, random = self.settings.train.augment, self._retain_random
        if host := self.site.host:
            return SiteClient(self.name, self._all_names, lambda: host, self._header, {}).batches(
                augment, random
            )
        if self.name not in self.settings.leaving:
            return self.batches(augment, random)
        if RETAIN not in self.arrays:
            raise InputError("It leaves whole, so it has no retain images. Add 'retain-data' to the needs.")
        images, labels = self.arrays[RETAIN]["images"], self.arrays[RETAIN]["labels"]

        def batch(rows: Rows) -> tuple[Tensor, Tensor]:
            moves: list[Move] = []
            return self.batcher.augmented(images[rows], augment, random, moves), self.moved(
                labels[rows], moves
            )

        return map(batch, shuffled_rows(len(images), self.settings.train.batch_size, random))

    def _proximal_loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Return `loss` with FedProx's term, which Flower's FedProx leaves to the clients."""
        pairs = zip(model.parameters(), self._global_parameters, strict=True)
        distance = sum((own - common).square().sum() for own, common in pairs)
        return self.loss(model, images, labels) + float(self._config["proximal-mu"]) / 2 * distance

    @cached_property
    def _global_parameters(self) -> list[Tensor]:
        return [parameter.detach() for parameter in self.load(self.arrays[MODEL]).parameters()]
