"""The model of a run with `model.freeze`. Run folders name this class, so it must keep its place."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from iff_fcu_app.core.errors import InputError, describe_unknown
from iff_fcu_app.ml import custom_model
from iff_fcu_app.ml.features import features

MAX_HEAD_INPUTS = 10_000  # one site's sums then take 400 MB
# How far rounding on another CPU may move an image's features, which have a length of 1.
ROUNDING = 1e-3
CELL, MOST_CELLS = 4, 32  # a dense head's grid has a place for so many pixels on a side, and at most so many


class RidgeModel(nn.Module):
    """A frozen backbone, an optional layer of fixed random features, and a linear head.

    Args:
        num_classes: The number of classes.
        backbone: A name for timm.create_model, or a user's own module:function.
        arguments: The keyword arguments of that call.
        image_size: The side of the images.
        layers: The backbone's modules whose mean outputs join its last features.
        random_features: The width of the random layer.
        pretrained: Whether to load timm's pretrained weights.
        dense: Whether the head runs at each place of a grid, on the `layers` alone, and so gives maps.

    Attributes:
        probe: The features that the backbone gave a fixed image when the run began.
    """

    projection: Tensor
    probe: Tensor

    def __init__(
        self,
        num_classes: int,
        backbone: str,
        arguments: dict[str, Any],
        image_size: int,
        layers: Sequence[str],
        random_features: int,
        pretrained: bool = False,
        dense: bool = False,
    ) -> None:
        super().__init__()
        # This is drawn first, so that the random layer does not depend on the number of classes.
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        if ":" in backbone:
            self.backbone = custom_model.create(backbone, arguments)
        else:
            self.backbone = timm.create_model(backbone, pretrained=pretrained, **arguments)
        self.name, self.image_size, self.layers = backbone, image_size, tuple(layers)
        self.dense = dense
        modules = [name for name, _ in self.backbone.named_modules() if name]
        for layer in self.layers:
            if layer not in modules:
                shallow_first = sorted(modules, key=lambda name: name.count("."))
                raise InputError(f"model.layers: {describe_unknown('layer', layer, shallow_first)}")

        self.eval()
        self.register_buffer("probe", self._features_of_fixed_image())
        width = len(self.probe)
        if width + random_features > MAX_HEAD_INPUTS:
            raise InputError(
                f"The backbone's {width:,} features and model.random-features = {random_features:,} are over "
                f"the limit of {MAX_HEAD_INPUTS:,} together. Name fewer model.layers, or lower that setting."
            )
        projection = random.standard_normal((width, random_features), np.float32)
        self.register_buffer("projection", torch.from_numpy(projection) / max(1, random_features) ** 0.5)
        self.head = nn.Linear(width + random_features, num_classes)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def embed(self, images: Tensor) -> Tensor:
        """Return the features of `images`. Each depth counts alike, and together they have a length of 1.

        A dense model gives them for each place, in the shape (n, places, d).
        """
        pooled: dict[str, Tensor] = {}
        with ExitStack() as hooks:
            for layer in self.layers:
                keep = partial(self._keep, pooled, layer)
                hooks.enter_context(self.backbone.get_submodule(layer).register_forward_hook(keep))
            last = self.backbone(images) if self.dense else features(self.backbone, images)
        if idle := [layer for layer in self.layers if layer not in pooled]:
            raise InputError(f"model.layers: the backbone never calls '{idle[0]}'. Name a module within it.")
        depths = [pooled[layer] for layer in self.layers] + ([] if self.dense else [last])
        return torch.cat([functional.normalize(depth, dim=-1) for depth in depths], dim=-1) / math.sqrt(
            len(depths)
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of `images`."""
        embedded = self.embed(images)
        logits: Tensor = self.head(torch.cat([embedded, torch.relu(embedded @ self.projection)], dim=-1))
        return as_maps(logits, self.image_size) if self.dense else logits

    def check_unchanged(self) -> None:
        """Raise an InputError unless the backbone still computes what it did when the run began."""
        if not (self._features_of_fixed_image() - self.probe).norm() <= ROUNDING:
            raise InputError(
                f"The backbone '{self.name}' no longer gives the features that the run began with. Restore "
                "its earlier code, or the earlier release of timm. It must draw nothing at random."
            )

    def _keep(
        self, pooled: dict[str, Tensor], layer: str, module: nn.Module, inputs: object, output: object
    ) -> None:
        """Put the mean of a layer's `output` over all positions into `pooled`, or its values on the grid."""
        if not isinstance(output, Tensor):
            raise InputError(f"model.layers: '{layer}' does not return a tensor. Name another module.")
        if output.ndim == 4 and getattr(self.backbone, "output_fmt", "") != "NHWC":
            output = output.movedim(1, -1)
        places = output.reshape(output.shape[0], -1, output.shape[-1])  # ONNX would fix a len
        if not self.dense:
            pooled[layer] = places.mean(1)
            return
        # A transformer's other tokens come before those of the patches.
        places = places[:, getattr(self.backbone, "num_prefix_tokens", 0) :]
        if math.isqrt(int(places.shape[1])) ** 2 != places.shape[1]:
            raise InputError(f"model.layers: '{layer}' does not return a square map. Name another module.")
        pooled[layer] = as_maps(places, grid_side(self.image_size)).flatten(2).transpose(1, 2)

    @torch.no_grad()
    def _features_of_fixed_image(self) -> Tensor:
        values = np.arange(3 * self.image_size**2) ** 2 % 251 / 125 - 1
        with one_thread():
            embedded = self.embed(torch.tensor(values).float().view(1, 3, self.image_size, self.image_size))[
                0
            ]
        return embedded.mean(0) if self.dense else embedded


def grid_side(image_size: int) -> int:
    """Return the number of places on each side of a dense head's grid, for images of this size."""
    return min(MOST_CELLS, image_size // CELL)


def as_maps(places: Tensor, side: int) -> Tensor:
    """Return the values at the `places` of a square, shaped (n, places, d), as maps with this `side`."""
    own_side = math.isqrt(int(places.shape[1]))
    maps = places.transpose(1, 2).reshape(places.shape[0], -1, own_side, own_side)
    return functional.interpolate(maps, (side, side), mode="bilinear")


@contextmanager
def one_thread() -> Iterator[None]:
    """Have PyTorch compute in one thread during the block, since more would change the last bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
