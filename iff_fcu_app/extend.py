"""The classes that you build on to write your own unlearning method, training Strategy or task.

Subclass `Method` or `IterativeMethod` for a method, `FedAvg` for a training Strategy, and `TrainClient` for
what any of them does at a site. `IffFcu` and `IffFcuClient` are our own method's two halves. `Section` is the
base of options, and `Weights` maps the names of a model's parameters and buffers to NumPy arrays.
A task has two halves, `Task` and `Objective`, or extends `MultiLabel`, `Segmentation` or `Detection`.
`load_strategy` builds a Strategy for your own ServerApp. docs/extending.md lists the public members.
"""

from clients.iff_fcu import IffFcuClient
from clients.train import TrainClient
from iff_fcu_app.core.config import Section
from iff_fcu_app.core.tasks.detection import Detection
from iff_fcu_app.core.tasks.multilabel import MultiLabel
from iff_fcu_app.core.tasks.segmentation import Segmentation
from iff_fcu_app.core.tasks.task import Task
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.jobs.standalone import load_strategy
from iff_fcu_app.ml.tasks.objective import Objective
from strategies.fedavg import FedAvg
from strategies.iff_fcu import IffFcu
from strategies.iterative import IterativeMethod
from strategies.method import Method

__all__ = [
    "Detection",
    "FedAvg",
    "IffFcu",
    "IffFcuClient",
    "IterativeMethod",
    "Method",
    "MultiLabel",
    "Objective",
    "Section",
    "Segmentation",
    "Task",
    "TrainClient",
    "Weights",
    "load_strategy",
]
