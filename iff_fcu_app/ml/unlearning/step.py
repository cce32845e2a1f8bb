"""The leaving site's step, in the paper's form and in the guarded one. Neither waits for the device."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.features import features, features_and_logits
from iff_fcu_app.ml.unlearning.contrastive import cosines, fusion_loss, unlikelihood_loss
from iff_fcu_app.ml.unlearning.frozen import FrozenModel
from iff_fcu_app.ml.unlearning.projection import project

UNLIKELIHOOD_WEIGHT = 0.2  # its weight in the guarded step's loss
Batches = Iterable[tuple[Tensor, bool]]  # each step's images, and whether FGMP follows it


@dataclass(frozen=True)
class LocalStage:
    """Both forms change `model`, which starts as the trained one, and return the last batch's figures."""

    trained: FrozenModel
    downgraded: FrozenModel
    device: Device
    tau: float
    fgmp: Callable[[nn.Module, Mapping[str, Tensor], float], None]
    fgmp_ratio: float

    def run_as_published(
        self, model: nn.Module, batches: Batches, optimiser: torch.optim.Optimizer
    ) -> dict[str, float]:
        start = _copy_of(model.train())
        for images, fgmp_is_due in batches:
            anchors = self.trained.features(images), self.downgraded.features(images)
            with self.device.autocast():
                z = features(model, images)
            similarities = cosines(z, *anchors)
            loss = fusion_loss(*similarities, self.tau)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if fgmp_is_due:
                self.fgmp(model, start, self.fgmp_ratio)
        # BatchNorm's running statistics now describe this site's images, so they stay here.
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
        """Adam and FGMP work on the `free` copy. The model takes only what the filters pass of its change."""
        start = _copy_of(model.eval())
        weights = {name: weight for name, weight in model.named_parameters() if name in projections}
        own = {name: free.get_parameter(name) for name in weights}
        optimiser = torch.optim.Adam(own.values(), rate)
        for images, fgmp_is_due in batches:
            z_trained, answers = self.trained.features_and_logits(images)
            with self.device.autocast():
                z, logits = features_and_logits(model, images)
            similarities = cosines(z, z_trained, self.downgraded.features(images))
            loss = fusion_loss(*similarities, self.tau)
            loss = loss + UNLIKELIHOOD_WEIGHT * unlikelihood_loss(logits.float(), answers.argmax(1))
            gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
            with torch.no_grad():
                for name, gradient in zip(weights, gradients, strict=True):
                    own[name].grad = project(gradient, projections[name])
                optimiser.step()
                if fgmp_is_due:
                    self.fgmp(free, start, self.fgmp_ratio)
                for name, weight in weights.items():
                    weight.copy_(start[name] + project(own[name] - start[name], projections[name]))
        return _figures(loss, *similarities)


def _copy_of(model: nn.Module) -> dict[str, Tensor]:
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return {name: tensor.detach().clone() for name, tensor in tensors}


def _figures(loss: Tensor, to_trained: Tensor, to_downgraded: Tensor) -> dict[str, float]:
    return {
        "loss": loss.item(),
        "cosine_to_trained": to_trained.mean().item(),
        "cosine_to_downgraded": to_downgraded.mean().item(),
    }
