"""The classes that you build on to write your own unlearning method or training Strategy.

Subclass `Method` or `IterativeMethod` for a method, `FedAvg` for a training Strategy, and `TrainClient` for
what any of them does at a site. `IffFcu` and `IffFcuClient` are our own method's two halves. `Section` is the
base of options, and `Weights` maps the names of a model's parameters and buffers to NumPy arrays.
`load_strategy` builds a Strategy for your own ServerApp. docs/extending.md lists the public members.
"""

from clients.iff_fcu import IffFcuClient
from clients.train import TrainClient
from iff_fcu_app.core.config import Section
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.jobs.standalone import load_strategy
from strategies.fedavg import FedAvg
from strategies.iff_fcu import IffFcu
from strategies.iterative import IterativeMethod
from strategies.method import Method

__all__ = [
    "FedAvg",
    "IffFcu",
    "IffFcuClient",
    "IterativeMethod",
    "Method",
    "Section",
    "TrainClient",
    "Weights",
    "load_strategy",
]
