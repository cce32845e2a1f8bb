"""What sites measure in the search for a strength: input covariances and drift. Neither client trains."""

import json
import math
from collections import Counter
from itertools import islice

import numpy as np
import torch
from flwr.common import NDArrays
from torch import Tensor, nn
from torch.nn import functional

from clients.site import SiteClient
from iff_fcu_app.audit.probes import sampled_units
from iff_fcu_app.core.messages import MODEL, Scalars
from iff_fcu_app.core.weights import Weights, add_scaled
from iff_fcu_app.ml.models import kernels

MOST_INPUTS = 4096  # a wider layer's input covariance would be larger than the model
MOST_ROWS = 2**14  # the most input vectors that one batch adds to one layer's covariance


class CovarianceClient(SiteClient):
    """Measures the input covariances, from which the server makes the null-space projections."""

    @torch.no_grad()
    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        """Measure mean(x x^T) for the inputs x of each kernel that may change.

        Args:
            parameters: The model.
            config: Has the `seed`, and the number of batches as `steps`.

        Returns:
            Arrays in the order of `parameters`, the number of training images, and no metrics. Each such
            kernel's place holds its input covariance, and all other arrays are empty.
        """
        model = self.load(parameters).eval()
        random = self.seeded(config)
        # The batches are drawn first, because the recorder draws from the same generator.
        batches = list(islice(self.batches((), random), int(config["steps"])))
        recorder = _InputRecorder(model, math.prod(self.spec.sides), self.device.target, random)
        for images, _ in batches:
            self.device.logits(model, images)

        covariances = recorder.covariances()
        arrays = [covariances.get(name, np.empty(0, np.float32)) for name in sorted(self.arrays[MODEL])]
        return arrays, len(self.site.train), {}


class _InputRecorder:
    """Hooks into a model's convolutional and linear layers, and sums x x^T over their inputs x.

    Args:
        model: The model to watch. It keeps the hooks.
        pixels: The number of pixels in one of the model's images.
        device: The device that the model is on.
        random: Chooses the input vectors if a batch has too many.
    """

    def __init__(
        self, model: nn.Module, pixels: int, device: torch.device, random: np.random.Generator
    ) -> None:
        self._pixels = pixels
        self._device = device
        self._random = random
        self._kernel_names = kernels(model)
        self._first_layer: nn.Module | None = None
        # These go by a kernel's names, so that layers with a tied kernel add to one sum.
        self._sums: dict[tuple[str, ...], Tensor] = {}
        self._counts: Counter[tuple[str, ...]] = Counter()
        for layer in self._kernel_names:
            layer.register_forward_pre_hook(self._record)

    def covariances(self) -> Weights:
        """Return the input covariance of each kernel that has been recorded, under each of its names."""
        covariances = {}
        for names, total in self._sums.items():
            for name in names:
                covariances[name] = (total / self._counts[names]).cpu().numpy()
        return covariances

    def _record(self, layer: nn.Conv2d | nn.Conv3d | nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        """Add the `inputs` of `layer` to its sum, unless the projection leaves that layer out."""
        if self._first_layer is None:
            self._first_layer = layer
        if not layer.weight.requires_grad or layer.weight.shape[1] > MOST_INPUTS:
            return
        if not isinstance(layer, nn.Linear) and layer.groups > 1:
            return
        rows = _as_rows(layer, inputs[0].float())
        if layer is self._first_layer and rows.shape[1] >= self._pixels:
            return  # each row would be a whole image
        if len(rows) > MOST_ROWS:
            rows = rows[torch.from_numpy(self._random.choice(len(rows), MOST_ROWS, replace=False))]
        with torch.autocast(self._device.type, enabled=False):
            if names := self._kernel_names[layer]:
                self._sums[names] = self._sums.get(names, 0) + rows.T @ rows
                self._counts[names] += len(rows)


def _as_rows(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Return the `inputs` of `layer` as a matrix, with one input vector in each row."""
    if isinstance(layer, nn.Linear):
        return inputs.reshape(-1, inputs.shape[-1])
    # Three colours tell too little, so the first layer takes whole patches.
    if isinstance(layer, nn.Conv2d) and layer.in_channels <= 3:
        padding = 0 if isinstance(layer.padding, str) else layer.padding
        inputs = functional.unfold(inputs, layer.kernel_size, layer.dilation, padding, layer.stride)
    return inputs.movedim(1, -1).reshape(-1, inputs.shape[1])


class DriftClient(SiteClient):
    """Measures the drift: the KL divergence between the model's answers before and after a change."""

    @torch.no_grad()
    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """Add the call's arrays `change` to the model at several strengths, and measure the drift at each.

        Args:
            parameters: The model before the change.
            config: Has the `seed`, the number of batches as `steps`, and the `strengths` as JSON.

        Returns:
            A loss of 0, the number of images that were used, and the mean `drifts` as JSON.
        """
        model = self.load(parameters)
        for layer in model.modules():
            # The batch's own statistics stand in for the fresh ones that the model will get.
            layer.training = isinstance(layer, nn.modules.batchnorm._BatchNorm)
        random = self.seeded(config)
        drawn = list(islice(self.batches((), random), int(config["steps"])))
        batches = [images for images, _ in drawn]
        truth = torch.cat([self.objective.truth(targets) for _, targets in drawn])
        units = torch.from_numpy(sampled_units(truth.numpy(), random)).to(self.device.target)

        def answers(strength: float) -> Tensor:
            """Return the sampled units' log-probabilities, under the model with the change at `strength`."""
            changed = add_scaled(self.arrays[MODEL], self.arrays["change"], strength)
            model.load_state_dict({name: torch.as_tensor(array) for name, array in changed.items()})
            logits = self.objective.logits(
                torch.cat([self.device.logits(model, images) for images in batches])
            )
            return logits.take_along_dim(units[:, :, None], 1).flatten(0, 1).log_softmax(1)

        before = answers(0)
        drifts = [
            functional.kl_div(answers(strength), before, reduction="batchmean", log_target=True).item()
            for strength in json.loads(str(config["strengths"]))
        ]
        return 0.0, len(truth), {"drifts": json.dumps(drifts)}
