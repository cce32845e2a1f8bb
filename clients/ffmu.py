"""The sites' side of FFMU's training."""

from typing import Any

import torch
from torch import nn

from clients.train import TrainClient
from iff_fcu_app.ml.unlearning.quantiser import dead_zone


class QuantisedClient(TrainClient):
    """Trains on gradients that are quantised to -1, 0 or +1."""

    def optimiser(self, model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        """Return SGD for `model` at `learning_rate`, which quantises the gradients before each step."""
        largest_zeroed = dead_zone(self.options.sigma, self.options.threshold)

        def quantise(*_: Any) -> None:
            for parameter in model.parameters():
                gradient = parameter.grad
                if gradient is not None:
                    outside_dead_zone = gradient.abs() > largest_zeroed
                    gradient.copy_(gradient.sign() * outside_dead_zone)

        optimiser = torch.optim.SGD(model.parameters(), learning_rate)
        optimiser.register_step_pre_hook(quantise)
        return optimiser
