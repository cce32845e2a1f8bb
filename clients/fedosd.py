"""The sites' side of FedOSD's unlearning rounds."""

import torch
from torch import Tensor, nn

from clients.train import TrainClient


class SgdClient(TrainClient):
    """Trains by plain SGD, so that an update is a sum of gradients, as FedOSD's projection assumes."""

    def optimiser(self, model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        """Return SGD without momentum for `model`, at `learning_rate`."""
        return torch.optim.SGD(model.parameters(), learning_rate)


class UnlearningLossClient(SgdClient):
    """Lowers the probability of the true class, at the leaving site."""

    def loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Return the mean of -log(1 - p / 2), where p is the probability of the true class.

        Unlike the negated cross-entropy, this loss has a lower bound.
        """
        true_class_probability = self.logits(model, images).softmax(1).gather(1, labels[:, None])
        return -torch.log1p(-true_class_probability / 2).mean()
