"""FedOSD's unlearning rounds. With plain SGD, an update is a sum of gradients, as its projection assumes."""

import torch
from torch import Tensor, nn

from clients.train import TrainClient


class SgdClient(TrainClient):
    def optimiser(self, model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), learning_rate)


class UnlearningLossClient(SgdClient):
    def loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Bounded below, unlike minus the cross-entropy."""
        true = self.logits(model, images).softmax(1).gather(1, labels[:, None])
        return -torch.log1p(-true / 2).mean()
