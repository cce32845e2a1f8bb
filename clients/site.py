"""The base class of every client, with the access to the site's images and to the model."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from flwr.client import NumPyClient
from flwr.common import NDArrays
from torch import Tensor, nn

from clients.frozen_backbone import FrozenBackbone
from iff_fcu_app.audit.canaries import Canaries
from iff_fcu_app.audit.marker import Marker
from iff_fcu_app.core.arrays import Pixels, Rows, Stats, Targets
from iff_fcu_app.core.errors import DivergedError, InputError
from iff_fcu_app.core.frozen import BIAS, WEIGHT
from iff_fcu_app.core.messages import MODEL, CallHeader, Reply, Scalars
from iff_fcu_app.core.metrics import pooled
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.plugins import add_import_path
from iff_fcu_app.core.sites import tickets_as_json
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.core.tasks.task import Answers, Task
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.data.cache import CacheEntry
from iff_fcu_app.data.site_store import SiteStore
from iff_fcu_app.data.sites import Site, Split
from iff_fcu_app.ml.augment import Move
from iff_fcu_app.ml.batches import Batcher, balanced_rows, shuffled_rows
from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.features import input_layer
from iff_fcu_app.ml.models import build_model, get_weights
from iff_fcu_app.ml.ridge_model import as_maps
from iff_fcu_app.ml.tasks.objective import Objective, objective_class
from iff_fcu_app.ml.training import infer


class SiteClient(NumPyClient):
    """Answers one message at a site. By itself, it describes the site and scores a model.

    A new client is built for each message. In all clients, `parameters` are a model's arrays, including its
    buffers, sorted by name.

    Args:
        name: The name of the site that the node stands for.
        all_names: The names of all sites that this machine knows, in their order.
        open_site: Opens the data of the site, or of the part that the call names. It is None if that site or
            part has been removed.
        header: The call's header, with the settings, the model's architecture and the options.
        arrays: All sets of arrays that the call has brought, by name.

    Attributes:
        names_in_reply: The sorted names of the arrays that `fit` returns, if they are not the model's.
        settings: The job's settings.
        options: The options of the Strategy that calls, as attributes.
        site_registry: The run's sites and parts, or None in a run's first job.
        device: The device and the precision to compute with.
    """

    names_in_reply: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        name: str,
        all_names: tuple[str, ...],
        open_site: Callable[[], Site] | None,
        header: CallHeader,
        arrays: dict[str, Weights],
    ) -> None:
        self.name = name
        self.settings = header.settings
        self.site_registry = header.site_registry
        self.options = SimpleNamespace(**header.options)
        self.arrays = arrays
        self.device = Device.choose(self.settings.compute, volumes=bool(self.settings.data.volume_size))
        self._all_names = all_names
        self._open_site = open_site
        self._spec = header.spec
        self._marker_label = header.marker_label
        self._header = header
        self._config: Scalars = {}
        self._passes = Counter[bool]()  # the images that have entered a model, with and without gradients
        add_import_path(self.settings.model.path)

    @cached_property
    def site(self) -> Site:
        """The data of the site, or of the part that the call names. It is opened on first use."""
        assert self._open_site is not None
        return self._open_site()

    @cached_property
    def marker(self) -> Marker | None:
        """The marker (a backdoor canary) that this site plants in its training images, if it has one."""
        site = self.site
        if self._marker_label is None or site.positions is None:
            return None
        share = self.settings.marker.share
        # A stratum does not tell whether an image has the marker's class, so none is spared for it.
        first_labels = (
            site.first_labels if self.task.annotation == "class" else np.full_like(site.first_labels, -1)
        )
        return Marker(site.secret, self._marker_label, first_labels, share, site.positions, site.train.labels)

    @cached_property
    def canaries(self) -> Canaries | None:
        """The canaries that this site plants in its training images, if it has any."""
        site, settings = self.site, self.settings.canaries
        if site.positions is None or not settings.planted:
            return None
        labels = np.zeros(site.positions.max(initial=0) + 1, np.int64)
        labels[site.positions] = site.train.labels
        free = np.full(len(site.positions), True)
        if self.marker:
            free = np.isin(np.arange(len(free)), self.marker.untouched)
        return Canaries(site.secret, settings, labels, len(site.classes), site.positions, free)

    @property
    def spec(self) -> ModelSpec:
        """The model's architecture and preprocessing. A run's first calls do not have it yet."""
        assert self._spec is not None
        return self._spec

    @cached_property
    def task(self) -> Task:
        """The run's task, with its classes."""
        return find_task(self.settings.data.task, self.spec.classes)

    @cached_property
    def objective(self) -> Objective:
        """The task's loss and predictions."""
        return objective_class(self.task)(self.spec)

    @cached_property
    def batcher(self) -> Batcher:
        """The `Batcher` that turns this site's pixels into the model's input."""
        return Batcher(self.spec, self.device, self.settings.train.batch_size)

    @cached_property
    def frozen_backbone(self) -> FrozenBackbone:
        """The site's copy of the backbone, in a run that has a frozen one."""
        return FrozenBackbone(self.spec, self.arrays[MODEL], CacheEntry(self.site.cache_entry), self.device)

    def _answer(self, kind: str, config: Scalars, state: bytes) -> Reply:
        """Call the method that a `kind` of message stands for, with `config`. Only a user's has a `state`."""
        self._config = config
        if kind == "query":
            return Reply(self.get_properties(config))
        names = sorted(self.arrays[MODEL])
        parameters = [self.arrays[MODEL][name] for name in names]
        weights = {}
        if kind == "evaluate":
            _, examples, metrics = self.evaluate(parameters, config)
        else:
            parameters, examples, metrics = self.fit(parameters, config)
            weights = dict(zip(self.names_in_reply or names, parameters, strict=True))
        return Reply(metrics, examples, weights, compute=self._passes[True] + self._passes[False] / 3)

    def get_properties(self, config: Scalars) -> Scalars:
        """Return the site's description of itself, for node discovery. `config` is not used."""
        answer: Scalars = {
            "name": self.name,
            "position": self._all_names.index(self.name),
            "sites": len(self._all_names),
        }
        if self._open_site is None:  # the site has been removed, and its images may have been deleted since
            return answer
        if self.site.share_limit is not None:
            answer |= {
                "share-limit": self.site.share_limit,
                "share-labels": self.site.share_labels,
                "files": self.site.files,
                "warnings": json.dumps(self.site.warnings),
            }
            if self.site_registry:
                answer["filed"] = tickets_as_json(
                    each.ticket for each in SiteStore(self.site_registry.folder).filed()
                )
        return answer | {
            "device": str(self.device),
            "classes": json.dumps(self.site.classes),
            "record": self.site.record.model_dump_json(),
            "changes": self.site.changes.model_dump_json(),
        }

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """Score a model on the site's images.

        Args:
            parameters: The model.
            config: May name one `split`. By default, all splits are scored. With `scores`, the result also
                has the scores over those splits, as numbers.

        Returns:
            A loss of 0, the number of images that were scored, and each split's stats as JSON.
        """
        model = self.load(parameters)
        names = [str(config["split"])] if "split" in config else self.site.splits
        by_split = {name: self.stats(model, self.site.splits[name]) for name in names}
        metrics: Scalars = {name: json.dumps(stats.tolist()) for name, stats in by_split.items()}
        if config.get("scores"):  # Flower's Strategies want the same keys from every site
            metrics |= dict.fromkeys(self.task.score_keys, 0.0) | self.task.scores(pooled(by_split.values()))
        return 0.0, sum(len(self.site.splits[name]) for name in names), metrics

    def load(self, parameters: NDArrays | Weights) -> nn.Module:
        """Return a new model with the weights `parameters`, on the site's device.

        With a frozen backbone it is the head alone, which `outputs` applies to the backbone's features.
        """
        if not self.spec.frozen:
            model = self.device.place(build_model(self.spec, parameters), self.spec.channels_last)
            passes = self._passes

            def count(layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
                passes[bool(getattr(output, "requires_grad", False))] += len(inputs[0])

            input_layer(model).register_forward_hook(count)
            return model
        if isinstance(parameters, list):
            parameters = dict(zip(sorted(self.arrays[MODEL]), parameters, strict=True))
        head = nn.Linear(parameters[WEIGHT].shape[1], len(parameters[BIAS]))
        head.load_state_dict(
            {"weight": torch.tensor(parameters[WEIGHT]), "bias": torch.tensor(parameters[BIAS])}
        )
        return head.requires_grad_(False)

    def outputs(self, model: nn.Module, images: Pixels) -> Iterator[tuple[slice, Tensor]]:
        """Yield the outputs of a `model` from `load` for batches of `images`, each after its rows.

        They are in fp32 and on the CPU.

        Raises:
            DivergedError: An output is not finite.
        """
        batches: Iterable[Tensor]
        if self.spec.frozen:
            backbone = self.frozen_backbone
            batches = (
                model(torch.from_numpy(each)) for each in backbone.head_inputs(backbone.in_chunks(images))
            )
        else:
            batches = infer(model, self.batcher.in_order(images), self.device)
        end = 0
        for outputs in batches:
            if not outputs.isfinite().all():  # argmax would take NaN for an answer
                raise DivergedError("The model's outputs are NaN or infinite.")
            start, end = end, end + len(outputs)
            yield slice(start, end), as_maps(outputs, self.spec.image_size) if self.spec.dense else outputs

    def all_outputs(self, model: nn.Module, images: Pixels) -> Tensor:
        """Return the `outputs` of `model` for `images` as one tensor."""
        return torch.cat([outputs for _, outputs in self.outputs(model, images)])

    def answers(self, model: nn.Module, split: Split) -> Answers:
        """Yield the predictions of `model` for the images of `split`, in batches with their targets."""
        for rows, outputs in self.outputs(model, split.images):
            yield self.objective.predict(outputs).numpy(), split.targets[rows]

    def stats(self, model: nn.Module, split: Split) -> Stats:
        """Return the task's stats of `model` on the images of `split`."""
        if not len(split):
            blank = self.task.blank(self.spec.sides)[None]
            predicted = self.objective.predict(torch.zeros(1, *self.objective.output_shape)).numpy()
            return np.zeros_like(self.task.stats(predicted, blank))
        return np.asarray(sum(self.task.stats(*batch) for batch in self.answers(model, split)))

    def dump(self, model: nn.Module) -> NDArrays:
        """Return a copy of the arrays of `model`, sorted by name, as `fit` must return them."""
        return [array for _, array in sorted(get_weights(model).items())]

    def seeded(self, config: Scalars) -> np.random.Generator:
        """Seed PyTorch from `config`, for dropout, and return the generator for all other draws."""
        torch.manual_seed(int(config["seed"]))
        return np.random.default_rng(int(config["seed"]))

    def batches(
        self, augment: Collection[str], random: np.random.Generator
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield batches of training images with their targets, without end.

        Training, unlearning and the measurements all draw their images in this same way.

        Args:
            augment: The names of the augmentations to apply.
            random: Draws the images and their augmentations.
        """
        for rows in self.training_rows(random):
            moves: list[Move] = []
            yield (
                self.batch_of(rows, augment, random, moves),
                self.moved(self.targets_as_trained(rows), moves),
            )

    def moved(self, targets: Targets, moves: Iterable[Move]) -> Tensor:
        """Return the `targets` of images that have made these `moves`."""
        moved = torch.tensor(targets)
        for move in moves:
            moved = self.objective.warp(moved, torch.from_numpy(move).float())
        return moved

    def batch_of(
        self,
        rows: Rows,
        augment: Collection[str],
        random: np.random.Generator,
        moves: list[Move] | None = None,
    ) -> Tensor:
        """Return some training images as a normalised batch on the device, as they are trained on.

        Args:
            rows: The images' rows in the training split.
            augment: The names of the augmentations to apply.
            random: Draws the augmentations.
            moves: Gets each move of the images.
        """
        on_gpu = self._images_on_gpu
        pixels = self.as_trained(rows) if on_gpu is None else self.batcher.take(on_gpu, rows)
        return self.batcher.augmented(pixels, augment, random, moves)

    @cached_property
    def _images_on_gpu(self) -> Pixels | Tensor | None:
        """All training images on the GPU, or None if there is no GPU with room for them.

        They are kept with the site's data, so a Ray worker still has them in the next round. A real site's
        process ends with its message, so it copies only the batches that it needs.
        """
        if self.settings.deployed:
            return None
        kept = self.site.kept
        train = self.site.train
        planted = (self._marker_label, self.settings.canaries)
        if planted not in kept and self.device.can_keep(train.images.nbytes):
            kept[planted] = self.batcher.keep_on_device(self.as_trained(np.arange(len(train))))
        return kept.get(planted)

    @cached_property
    def _training_labels(self) -> Rows:
        """The classes or strata that the site trains on. A marker and twins change some of them."""
        labels = self.marker.labels if self.marker else self.site.train.labels
        return self.canaries.training_labels(labels) if self.canaries else labels

    def training_rows(self, random: np.random.Generator) -> Iterator[Rows]:
        """Return endless batches of rows of the training split, drawn by `random` under `train.balance`."""
        train = self.settings.train
        labels = self._training_labels
        if not len(labels):
            raise InputError("It has no training image, so a method cannot have it train.")
        if train.balance:
            return balanced_rows(labels, train.balance, train.batch_size, random)
        return shuffled_rows(len(labels), train.batch_size, random)

    def as_trained(self, rows: Rows) -> Pixels:
        """Return the training images at `rows` as they are trained on, with the marker and the noise."""
        images = self.site.train.images[rows]
        if self.canaries:
            images = self.canaries.with_noise(images, rows)
        return self.marker.as_trained(images, rows) if self.marker else images

    def targets_as_trained(self, rows: Rows) -> Targets:
        """Return the targets that the training images at `rows` are trained with, some of which are wrong."""
        targets = np.array(self.site.train.targets[rows])
        is_wrong = np.full(len(rows), False)
        if self.marker:
            is_wrong |= self.marker.marked[rows]
        if self.canaries:
            is_wrong |= self.canaries.mislabelled[rows]
        if is_wrong.any():
            targets[is_wrong] = self.task.mark(targets[is_wrong], self._training_labels[rows[is_wrong]])
        return targets
