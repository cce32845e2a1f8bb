"""What sites measure for an automatic strength. Neither client trains."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import torch
from flwr.common import NDArrays
from torch import Tensor, nn
from torch.nn import functional

from clients.site import SiteClient
from iff_fcu_app.core.messages import MODEL, Scalars
from iff_fcu_app.core.weights import add_scaled
from iff_fcu_app.ml.models import kernels

MOST_INPUTS = 4096  # a wider layer's moments would outweigh the model
MOST_ROWS = 2**14  # of one batch, for one layer


class CovarianceClient(SiteClient):
    @torch.no_grad()
    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        """In each kernel's place, the second moments of its inputs. All other arrays are empty."""
        model, random, called = self.load(parameters).eval(), self.seeded(config), list[nn.Module]()
        sums, counts, named = dict[tuple[str, ...], Tensor](), Counter[tuple[str, ...]](), kernels(model)

        def add(layer: nn.Conv2d | nn.Linear, inputs: tuple[Tensor, ...]) -> None:
            called.append(layer)
            if not layer.weight.requires_grad or layer.weight.shape[1] > MOST_INPUTS:
                return
            if isinstance(layer, nn.Conv2d) and layer.groups > 1:
                return
            rows = _as_rows(layer, inputs[0].float())
            if layer is called[0] and rows.shape[1] >= self.spec.image_size**2:
                return  # each row would be a whole image
            if len(rows) > MOST_ROWS:
                rows = rows[torch.from_numpy(random.choice(len(rows), MOST_ROWS, replace=False))]
            with torch.autocast(self.device.target.type, enabled=False):
                if names := named[layer]:
                    sums[names] = sums.get(names, 0) + rows.T @ rows
                    counts[names] += len(rows)

        batches = list(islice(self.batches((), random), int(config["steps"])))
        for layer in named:
            layer.register_forward_pre_hook(add)
        for images, _ in batches:
            self.device.logits(model, images)

        covariances = {name: (sums[names] / counts[names]).cpu().numpy() for names in sums for name in names}
        arrays = [covariances.get(name, np.empty(0, np.float32)) for name in sorted(self.arrays[MODEL])]
        return arrays, len(self.site.train), {}


def _as_rows(layer: nn.Module, inputs: Tensor) -> Tensor:
    if not isinstance(layer, nn.Conv2d):
        return inputs.reshape(-1, inputs.shape[-1])
    if layer.in_channels <= 3:  # three colours tell too little, so the first layer takes whole patches
        padding = 0 if isinstance(layer.padding, str) else layer.padding
        inputs = functional.unfold(inputs, layer.kernel_size, layer.dilation, padding, layer.stride)
    return inputs.movedim(1, -1).reshape(-1, inputs.shape[1])


class DriftClient(SiteClient):
    @torch.no_grad()
    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """The mean KL divergence of its answers, when `change` is added at each strength."""
        model, weights = self.load(parameters), self.arrays[MODEL]
        for layer in model.modules():
            # The batch's own statistics stand in for the fresh ones that the model will get.
            layer.training = isinstance(layer, nn.modules.batchnorm._BatchNorm)
        batches = [x for x, _ in islice(self.batches((), self.seeded(config)), int(config["steps"]))]

        def answers(strength: float) -> Tensor:
            tried = add_scaled(weights, self.arrays["change"], strength)
            model.load_state_dict({name: torch.as_tensor(array) for name, array in tried.items()})
            return torch.cat([self.device.logits(model, images) for images in batches]).log_softmax(1)

        before = answers(0)
        drifts = [
            functional.kl_div(answers(strength), before, reduction="batchmean", log_target=True).item()
            for strength in json.loads(str(config["strengths"]))
        ]
        return 0.0, len(before), {"drifts": json.dumps(drifts)}
