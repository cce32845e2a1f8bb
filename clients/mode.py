"""MoDe's memory guidance at the leaving site: train on the degradation model's answers."""

from torch import Tensor, nn

from clients.train import TrainClient


class GuidedClient(TrainClient):
    def loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return super().loss(model, images, self.logits(self.teacher, images).argmax(1))
