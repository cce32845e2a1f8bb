"""The client that every local procedure builds on. By itself it describes its site and scores a model."""

import json
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import torch
from flwr.client import NumPyClient
from flwr.common import NDArrays
from torch import Tensor, nn

from iff_fcu_app.audit.marker import Marker
from iff_fcu_app.core.arrays import Pixels, Rows
from iff_fcu_app.core.messages import CallHeader, Scalars
from iff_fcu_app.core.metrics import Confusion, confusion_matrix
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.plugins import add_import_path
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.data.sites import Site, Split
from iff_fcu_app.ml.batches import Batcher, balanced_rows, shuffled_rows
from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.models import build_model, get_weights
from iff_fcu_app.ml.training import infer


class SiteClient(NumPyClient):
    """Lives for one message. `parameters` are a model's arrays, buffers included, sorted by name."""

    def __init__(
        self,
        name: str,
        all_names: tuple[str, ...],
        open_site: Callable[[], Site] | None,
        header: CallHeader,
        arrays: dict[str, Weights],
    ) -> None:
        self.name, self._open_site, self._spec = name, open_site, header.spec
        self._all_names, self._marker_label = all_names, header.marker_label
        self.settings, self.site_registry = header.settings, header.site_registry
        self.options = SimpleNamespace(**header.options)
        self.arrays = arrays  # all that the message brought
        self.device = Device.choose(self.settings.compute)
        add_import_path(self.settings.model.path)

    @cached_property
    def site(self) -> Site:
        assert self._open_site is not None
        return self._open_site()

    @cached_property
    def marker(self) -> Marker | None:
        # Once a site's data has changed, nothing tells which of a part's images carried the marker.
        if self._marker_label is None or (self.site.host and not self.site.original_training):
            return None
        labels, places = self.site.original_training or (self.site.train.labels, None)
        return Marker(self.site.secret, self._marker_label, labels, self.settings.marker.share, places)

    @property
    def spec(self) -> ModelSpec:
        assert self._spec is not None
        return self._spec

    @cached_property
    def batcher(self) -> Batcher:
        return Batcher(self.spec, self.device, self.settings.train.batch_size)

    def get_properties(self, config: Scalars) -> Scalars:
        answer: Scalars = {
            "name": self.name,
            "position": self._all_names.index(self.name),
            "sites": len(self._all_names),
        }
        if self._open_site is None:  # it has been removed, and its images may have been deleted since
            return answer
        if self.site.share_limit is not None:
            answer |= {"share-limit": self.site.share_limit, "files": self.site.files}
        return answer | {
            "device": str(self.device),
            "classes": json.dumps(self.site.classes),
            "record": self.site.record.model_dump_json(),
        }

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """One confusion matrix per split."""
        model = self.load(parameters)
        names = [str(config["split"])] if "split" in config else self.site.splits
        matrices = {name: self.confusion(model, self.site.splits[name]) for name in names}
        metrics: Scalars = {name: json.dumps(matrix) for name, matrix in matrices.items()}
        return 0.0, int(np.sum(list(matrices.values()))), metrics

    def load(self, parameters: NDArrays | Weights) -> nn.Module:
        return self.device.place(build_model(self.spec, parameters), self.spec.channels_last)

    def dump(self, model: nn.Module) -> NDArrays:
        return [array for _, array in sorted(get_weights(model).items())]

    def seeded(self, config: Scalars) -> np.random.Generator:
        """Seed PyTorch, for dropout, and return the generator for everything else."""
        torch.manual_seed(int(config["seed"]))
        return np.random.default_rng(int(config["seed"]))

    def batches(
        self, augment: Collection[str], random: np.random.Generator
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless training images with their labels, drawn alike in every stage."""
        for rows in self.training_rows(random):
            labels = (self.marker or self.site.train).labels[rows]
            yield self.batch_of(rows, augment, random), torch.from_numpy(labels)

    def batch_of(self, rows: Rows, augment: Collection[str], random: np.random.Generator) -> Tensor:
        pixels = self.as_trained(rows) if self._kept is None else self.batcher.take(self._kept, rows)
        return self.batcher.augmented(pixels, augment, random)

    @cached_property
    def _kept(self) -> Pixels | Tensor | None:
        """All training images, on a GPU that has room. A Ray worker still has them in the next round."""
        kept, train = self.site.kept, self.site.train
        if self._marker_label not in kept and self.device.can_keep(train.images.nbytes):
            kept[self._marker_label] = self.batcher.keep_on_device(self.as_trained(np.arange(len(train))))
        return kept.get(self._marker_label)

    def training_rows(self, random: np.random.Generator) -> Iterator[Rows]:
        settings, labels = self.settings.train, (self.marker or self.site.train).labels
        if settings.balance:
            return balanced_rows(labels, settings.balance, settings.batch_size, random)
        return shuffled_rows(len(labels), settings.batch_size, random)

    def as_trained(self, rows: Rows) -> Pixels:
        images = self.site.train.images[rows]
        return self.marker.as_trained(images, rows) if self.marker else images

    def confusion(self, model: nn.Module, split: Split) -> Confusion:
        predictions = np.empty(0, dtype=np.int64)
        if len(split):
            predictions = infer(model, self.batcher.in_order(split.images), self.device).argmax(1).numpy()
        return confusion_matrix(split.labels, predictions, len(self.site.classes))
