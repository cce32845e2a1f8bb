"""The classes that you build on to write your own unlearning method or training Strategy.

Subclass `Method` for a method, `FedAvg` for a training Strategy, and `TrainClient` for what either of them
does at a site. `Section` is the base of their options, and `Weights` maps the names of a model's parameters
and buffers to NumPy arrays. docs/extending.md lists the public members, and has examples.
"""

from clients.train import TrainClient
from iff_fcu_app.core.config import Section
from iff_fcu_app.core.weights import Weights
from strategies.fedavg import FedAvg
from strategies.method import Method

__all__ = ["FedAvg", "Method", "Section", "TrainClient", "Weights"]
