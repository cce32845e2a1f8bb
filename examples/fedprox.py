"""FedProx (Li et al., 2020), as a training Strategy. With mu = 0 it is FedAvg.

iff-fcu train --out RUN --set train.strategy=examples/fedprox.py:FedProx --set options.fedprox.mu=0.1
"""

from pydantic import Field
from torch import Tensor, nn

from iff_fcu_app.extend import FedAvg, Section, TrainClient


class ProximalClient(TrainClient):
    def loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        # The teacher is the round's global model.
        pairs = zip(model.parameters(), self.teacher.parameters(), strict=True)
        mu: float = self.options.mu
        return super().loss(model, images, labels) + mu / 2 * sum((a - b).square().sum() for a, b in pairs)


class FedProx(FedAvg):
    client = ProximalClient

    class Options(Section):
        mu: float = Field(default=0.01, ge=0)
