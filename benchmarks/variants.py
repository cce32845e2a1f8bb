"""Another model and another optimiser, to show that the methods are not made for one of each.

Name them as model.name=benchmarks.variants:group_norm_cnn and train.strategy=benchmarks.variants:Sgd.
"""

import torch
from torch import nn

from iff_fcu_app.extend import FedAvg, TrainClient


def group_norm_cnn(num_classes: int) -> nn.Module:
    """Four convolutions with GroupNorm, and no shortcut."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 32, 2), (32, 48, 1), (48, 64, 2), (64, 96, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.GroupNorm(8, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, num_classes))


class SgdClient(TrainClient):
    def optimiser(self, model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9)


class Sgd(FedAvg):
    """FedAvg in which the sites train by SGD with momentum."""

    client = SgdClient
