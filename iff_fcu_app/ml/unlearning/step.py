"""IFF-FCU's unlearning loop at the leaving site. No step of it waits for the device."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.features import features
from iff_fcu_app.ml.unlearning.contrastive import cosines
from iff_fcu_app.ml.unlearning.frozen import FrozenModel

Batches = Iterable[tuple[Tensor, bool]]  # each step's images, and whether FGMP follows it


@dataclass(frozen=True)
class LocalStage:
    """The leaving site's unlearning loop.

    Attributes:
        trained: The trained model, from whose features the loss pushes away.
        downgraded: A model that never saw any site's data, towards whose features the loss pulls.
        device: The device and the precision.
        loss: Takes a batch's features under the model, the trained model and the downgraded model.
        fgmp: The frequency-guided memory preservation that follows some of the steps. It takes the model and
            the trained model's parameters.
    """

    trained: FrozenModel
    downgraded: FrozenModel
    device: Device
    loss: Callable[[Tensor, Tensor, Tensor], Tensor]
    fgmp: Callable[[nn.Module, Mapping[str, Tensor]], None]

    def run(self, model: nn.Module, batches: Batches, optimiser: torch.optim.Optimizer) -> dict[str, float]:
        """Unlearn, and return the last batch's loss and its mean cosines to the two frozen models.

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
            loss = self.loss(z.float(), z_trained.float(), z_downgraded.float())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if fgmp_is_due:
                with torch.no_grad():
                    self.fgmp(model, start)
        # BatchNorm's running statistics now describe this site's images, so they must not leave the site.
        for name, buffer in model.named_buffers():
            buffer.copy_(start.get(name, buffer))
        return _figures(loss, *cosines(z, z_trained, z_downgraded))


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
