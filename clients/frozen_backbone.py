"""A site's copy of a frozen backbone, which turns the site's images into the inputs of the head."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from iff_fcu_app.core.arrays import Pixels, Rows
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.frozen import BIAS, PROJECTION, WEIGHT, frozen_digest, frozen_part
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.store.files import read_weights, write_weights
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.data.cache import CacheEntry, cache_folder
from iff_fcu_app.data.feature_cache import FeatureCache, Features
from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.embedder import Embedder
from iff_fcu_app.ml.models import build_model
from iff_fcu_app.ml.ridge_model import RidgeModel

CHUNK = 256  # the images that are in memory at a time. The sums' last bits depend on it
DENSE_CHUNK = 32  # the same, if each has features at many places
PerImage = TypeVar("PerImage", Pixels, Rows)


class FrozenBackbone:
    """The frozen part of a run's model at one site. The site keeps the weights, so they are sent only once.

    Args:
        spec: The model's description, with the digest of its frozen weights.
        model: The model that the call has brought, which may be its head alone.
        entry: The cache entry of the site or the part.
        device: The device to compute on. Features are always computed in fp32.

    Attributes:
        is_here: Whether the site has the frozen weights, from this call or an earlier one.
    """

    def __init__(self, spec: ModelSpec, model: Weights, entry: CacheEntry, device: Device) -> None:
        self._spec, self._entry = spec, entry
        self._device = replace(device, bf16=False)
        self._file = cache_folder() / f"backbone-{spec.frozen_digest}.safetensors"
        self.is_here = self._is_stored()
        if not self.is_here and frozen_part(model):
            if frozen_digest(model) != spec.frozen_digest:
                raise InputError("The backbone's weights are not those that the run began with.")
            # Simulated sites share the cache, and get the weights at the same time.
            with CacheEntry(self._file.stem).locked():
                write_weights(self._file, frozen_part(model))
            self.is_here = True

    def in_chunks(self, images: PerImage) -> Iterator[PerImage]:
        """Yield `images`, given as pixels or as rows, a few at a time."""
        size = DENSE_CHUNK if self._spec.dense else CHUNK
        for start in range(0, len(images), size):
            yield images[start : start + size]

    def feature_cache(self) -> FeatureCache:
        """Return the site's cached features, as they are now."""
        weights, backbone_digest = self._stored
        spec = self._spec
        network = [spec.arguments[key] for key in ("backbone", "arguments", "layers")]
        name = hashlib.sha256(ascii([backbone_digest, network, spec.mean, spec.std]).encode()).hexdigest()
        return FeatureCache(self._entry, name[:32], len(weights[PROJECTION]))

    def features(self, chunks: Iterable[Pixels]) -> Iterator[Features]:
        """Yield the features of each of the `chunks` of images. They are computed only once, unless dense."""
        if self._spec.dense:  # these would take many times the room of the images
            yield from map(self._compute, chunks)
            return
        cache = self.feature_cache()
        for images in chunks:
            yield cache.get(images, self._compute)

    def head_inputs(self, chunks: Iterable[Pixels]) -> Iterator[Features]:
        """Yield the features of each of the `chunks` of images, followed by their random features."""
        projection = self._stored[0][PROJECTION]
        for features in self.features(chunks):
            yield np.concatenate([features, np.maximum(features @ projection, 0)], axis=-1)

    def _is_stored(self) -> bool:
        try:
            return self._file.exists() and bool(self._stored)
        except JobError:
            return False

    @cached_property
    def _stored(self) -> tuple[Weights, str]:
        try:
            return _read_backbone(self._file, self._spec.frozen_digest)
        except InputError:
            raise JobError("Its cache has lost the backbone while the job ran. Repeat the command.") from None

    def _compute(self, images: Pixels) -> Features:
        threads = torch.get_num_threads() if self._device.target.type == "cpu" else 1
        return _embedder(self._file, self._spec.model_dump_json(), self._device, threads)(images)


@lru_cache(maxsize=1)
def _read_backbone(file: Path, digest: str | None) -> tuple[Weights, str]:
    """Return the frozen weights in `file`, and their digest without the random layer."""
    weights = read_weights(file)
    if frozen_digest(weights) != digest:
        raise InputError(f"{file} is damaged.")
    return weights, frozen_digest({name: array for name, array in weights.items() if name != PROJECTION})


@lru_cache(maxsize=1)
def _embedder(file: Path, spec_as_json: str, device: Device, threads: int) -> Embedder:
    """Return an embedder with the frozen weights in `file`. A worker keeps it between messages."""
    spec = ModelSpec.model_validate_json(spec_as_json)
    weights, _ = _read_backbone(file, spec.frozen_digest)
    shape = (spec.arguments["num_classes"], sum(weights[PROJECTION].shape))
    model = build_model(spec, weights | {WEIGHT: np.zeros(shape), BIAS: np.zeros(shape[0])})
    assert isinstance(model, RidgeModel)
    return Embedder(spec, model, device, threads)
