"""The leaving site's side of MoDe's memory guidance."""

from torch import Tensor, nn

from clients.train import TrainClient


class GuidedClient(TrainClient):
    """Trains on the answers of the degradation model, which the server sends as the teacher."""

    def loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy with the teacher's answers in place of the true labels."""
        teacher_answers = self.logits(self.teacher, images).argmax(1)
        return super().loss(model, images, teacher_answers)
