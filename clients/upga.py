"""The leaving site's side of UPGA."""

from collections.abc import Sequence
from itertools import islice

import torch
from flwr.common import NDArrays
from torch import Tensor

from clients.site import SiteClient
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.ml.device import to_device

MOMENTUM = 0.9
MOST_GRADIENT = 5  # the norm to which gradients are clipped


class AscentClient(SiteClient):
    """Ascends the task's loss, within a ball around the reference model that it starts from.

    The call also brings the arrays `own`, which are this site's last local model from the training.
    """

    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        """Ascend until the model is far enough from the site's last local model, or the steps run out.

        Args:
            parameters: The reference model.
            config: Has the `seed`, the most `steps`, the `learning-rate`, and the ball's `radius`.

        Returns:
            The new model, the number of training images, and the last `loss` with the `steps` taken.
        """
        model = self.load(parameters).train()
        radius = float(config["radius"])
        trainable = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        current = list(trainable.values())
        reference = [tensor.detach().clone() for tensor in current]
        last_local = [torch.tensor(self.arrays["own"][name], device=self.device.target) for name in trainable]
        far_enough = _distance(reference, last_local) ** 2 + self.options.threshold
        optimiser = torch.optim.SGD(current, float(config["learning-rate"]), MOMENTUM)

        steps = 0
        batches = self.batches(self.settings.train.augment, self.seeded(config))
        for images, labels in islice(batches, int(config["steps"])):
            logits = self.device.logits(model, images)
            loss = self.objective.loss(logits, to_device(labels, images.device))
            optimiser.zero_grad()
            (-loss).backward()
            torch.nn.utils.clip_grad_norm_(current, MOST_GRADIENT)
            optimiser.step()
            steps += 1
            _project_into_ball(current, reference, radius)
            if _distance(current, last_local) ** 2 > far_enough:
                break
        return self.dump(model), len(self.site.train), {"loss": loss.item(), "steps": steps}


def _project_into_ball(tensors: Sequence[Tensor], centres: Sequence[Tensor], radius: float) -> None:
    """Move `tensors` towards `centres`, in place, until they are no farther away than `radius`."""
    distance = _distance(tensors, centres)
    if distance > radius:
        for tensor, centre in zip(tensors, centres, strict=True):
            tensor.data.lerp_(centre, 1 - radius / distance)


@torch.no_grad()
def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """Return the Euclidean distance between two models, given as the tensors `first` and `second`."""
    distances = torch.stack([torch.dist(one, other) for one, other in zip(first, second, strict=True)])
    return distances.square().sum().sqrt().item()
