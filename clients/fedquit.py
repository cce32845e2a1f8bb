"""FedQUIT's step: learn from a teacher that no longer believes in the true class."""

from torch import Tensor, nn
from torch.nn import functional

from clients.train import TrainClient


class FedQuitClient(TrainClient):
    def loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        taught = self.logits(self.teacher, images)
        taught = taught.scatter(1, labels[:, None], taught.amin(1, keepdim=True))
        learnt = self.logits(model, images).log_softmax(1)
        return functional.kl_div(learnt, taught.log_softmax(1), reduction="batchmean", log_target=True)
