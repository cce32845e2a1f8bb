"""IFF-FCU's unlearning loop at the leaving site, in the paper's form and under the null-space projection.

No step of either loop waits for the device.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.features import features, features_and_logits
from iff_fcu_app.ml.unlearning.contrastive import cosines, fusion_loss, unlikelihood_loss
from iff_fcu_app.ml.unlearning.frozen import FrozenModel
from iff_fcu_app.ml.unlearning.projection import project

UNLIKELIHOOD_WEIGHT = 0.2  # the factor on the unlikelihood loss, which only the projected form has
Batches = Iterable[tuple[Tensor, bool]]  # each step's images, and whether FGMP follows it


@dataclass(frozen=True)
class LocalStage:
    """The leaving site's unlearning loop, with what its two forms share.

    Both forms return the last batch's loss, and its mean cosines to the trained and the downgraded model.

    Attributes:
        trained: The trained model, from whose features the loss pushes away.
        downgraded: A model that never saw any site's data, towards whose features the loss pulls.
        device: The device and the precision.
        tau: The temperature of the contrastive loss.
        fgmp: The rule of frequency-guided memory preservation, from the module `fgmp`.
        fgmp_ratio: The share of the frequencies on each axis that this rule counts as low.
    """

    trained: FrozenModel
    downgraded: FrozenModel
    device: Device
    tau: float
    fgmp: Callable[[nn.Module, Mapping[str, Tensor], float], None]
    fgmp_ratio: float

    def run_as_published(
        self, model: nn.Module, batches: Batches, optimiser: torch.optim.Optimizer
    ) -> dict[str, float]:
        """Unlearn in the paper's form, and return the last batch's figures.

        Args:
            model: A copy of the trained model. Its parameters change in place, and its buffers do not.
            batches: Each step's images, and whether FGMP follows that step.
            optimiser: The optimiser of the model's parameters.
        """
        start = _copy_of(model.train())
        for images, fgmp_is_due in batches:
            z_trained = self.trained.features(images)
            z_downgraded = self.downgraded.features(images)
            with self.device.autocast():
                z = features(model, images)
            similarities = cosines(z, z_trained, z_downgraded)
            loss = fusion_loss(*similarities, self.tau)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if fgmp_is_due:
                self.fgmp(model, start, self.fgmp_ratio)
        # BatchNorm's running statistics now describe this site's images, so they must not leave the site.
        for name, buffer in model.named_buffers():
            buffer.copy_(start.get(name, buffer))
        return _figures(loss, *similarities)

    def run_projected(
        self,
        model: nn.Module,
        free: nn.Module,
        batches: Batches,
        projections: Mapping[str, Tensor],
        rate: float,
    ) -> dict[str, float]:
        """Unlearn under the null-space projection, and return the last batch's figures.

        Adam and FGMP work on an unconstrained copy of the model. After each step, the model takes only the
        projected part of that copy's change. BatchNorm's statistics stay fixed.

        Args:
            model: A copy of the trained model. Its projected kernels change in place.
            free: A second copy of the trained model, which serves as the unconstrained one.
            batches: Each step's images, and whether FGMP follows that step.
            projections: The projection matrix of each kernel that may change, by the kernel's name.
            rate: Adam's learning rate.
        """
        start = _copy_of(model.eval())
        weights = {name: weight for name, weight in model.named_parameters() if name in projections}
        free_weights = {name: free.get_parameter(name) for name in weights}
        optimiser = torch.optim.Adam(free_weights.values(), rate)
        for images, fgmp_is_due in batches:
            z_trained, trained_logits = self.trained.features_and_logits(images)
            with self.device.autocast():
                z, logits = features_and_logits(model, images)
            similarities = cosines(z, z_trained, self.downgraded.features(images))
            loss = fusion_loss(*similarities, self.tau)
            loss = loss + UNLIKELIHOOD_WEIGHT * unlikelihood_loss(logits.float(), trained_logits.argmax(1))
            gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
            with torch.no_grad():
                for name, gradient in zip(weights, gradients, strict=True):
                    free_weights[name].grad = project(gradient, projections[name])
                optimiser.step()
                if fgmp_is_due:
                    self.fgmp(free, start, self.fgmp_ratio)
                for name, weight in weights.items():
                    weight.copy_(start[name] + project(free_weights[name] - start[name], projections[name]))
        return _figures(loss, *similarities)


def _copy_of(model: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the parameters and buffers of `model`, by name."""
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return {name: tensor.detach().clone() for name, tensor in tensors}


def _figures(loss: Tensor, to_trained: Tensor, to_downgraded: Tensor) -> dict[str, float]:
    """Return one batch's loss and mean cosines as plain numbers, which waits for the device."""
    return {
        "loss": loss.item(),
        "cosine_to_trained": to_trained.mean().item(),
        "cosine_to_downgraded": to_downgraded.mean().item(),
    }
