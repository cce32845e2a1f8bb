"""What a method or a training Strategy of your own builds on. docs/extending.md lists the public members."""

from clients.train import TrainClient
from iff_fcu_app.core.config import Section
from iff_fcu_app.core.weights import Weights
from strategies.fedavg import FedAvg
from strategies.method import Method

__all__ = ["FedAvg", "Method", "Section", "TrainClient", "Weights"]
