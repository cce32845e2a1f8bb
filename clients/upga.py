"""UPGA's step: gradient ascent, held inside a ball around the model that it starts from."""

from collections.abc import Sequence
from itertools import islice

import torch
from flwr.common import NDArrays
from torch import Tensor
from torch.nn import functional

from clients.site import SiteClient
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.ml.device import to_device

MOMENTUM, MOST_GRADIENT = 0.9, 5


class AscentClient(SiteClient):
    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        model, radius = self.load(parameters).train(), float(config["radius"])
        trainable = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        current = list(trainable.values())
        reference = [tensor.detach().clone() for tensor in current]
        own = [torch.tensor(self.arrays["own"][name], device=self.device.target) for name in trainable]
        far_enough = _distance(reference, own) ** 2 + self.options.threshold
        optimiser = torch.optim.SGD(current, float(config["learning-rate"]), MOMENTUM)

        steps, batches = 0, self.batches(self.settings.train.augment, self.seeded(config))
        for images, labels in islice(batches, int(config["steps"])):
            loss = functional.cross_entropy(
                self.device.logits(model, images), to_device(labels, images.device)
            )
            optimiser.zero_grad()
            (-loss).backward()
            torch.nn.utils.clip_grad_norm_(current, MOST_GRADIENT)
            optimiser.step()
            steps += 1
            if (distance := _distance(current, reference)) > radius:
                for tensor, centre in zip(current, reference, strict=True):
                    tensor.data.lerp_(centre, 1 - radius / distance)
            if _distance(current, own) ** 2 > far_enough:
                break
        return self.dump(model), len(self.site.train), {"loss": loss.item(), "steps": steps}


@torch.no_grad()
def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    return (
        torch.stack([torch.dist(a, b) for a, b in zip(first, second, strict=True)])
        .square()
        .sum()
        .sqrt()
        .item()
    )
