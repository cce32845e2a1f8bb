"""FFMU's local training: each step follows the quantised gradient."""

from typing import Any

import torch
from torch import nn

from clients.train import TrainClient
from iff_fcu_app.ml.unlearning.quantiser import dead_zone


class QuantisedClient(TrainClient):
    def optimiser(self, model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        zero = dead_zone(self.options.sigma, self.options.threshold)

        def quantise(*_: Any) -> None:
            for gradient in (p.grad for p in model.parameters() if p.grad is not None):
                gradient.copy_(gradient.sign() * (gradient.abs() > zero))

        optimiser = torch.optim.SGD(model.parameters(), learning_rate)
        optimiser.register_step_pre_hook(quantise)
        return optimiser
