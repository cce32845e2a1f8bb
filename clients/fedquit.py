"""The leaving site's side of FedQUIT."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.train import TrainClient
from iff_fcu_app.ml.training import adam


class FedQuitClient(TrainClient):
    """Distils from a teacher whose logit for the true class is replaced by its lowest logit."""

    def loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Return KL(teacher || model), with the teacher's logits changed to reject the true class."""
        teacher_logits = self.logits(self.teacher, images)
        lowest = teacher_logits.amin(1, keepdim=True)
        teacher_logits = teacher_logits.scatter(1, labels[:, None], lowest)
        log_probabilities = self.logits(model, images).log_softmax(1)
        target = teacher_logits.log_softmax(1)
        return functional.kl_div(log_probabilities, target, reduction="batchmean", log_target=True)

    def optimiser(self, model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        """Return Adam for `model`, since `learning_rate` is meant for that, whatever the training uses."""
        return adam(model, self.settings.train, learning_rate)
