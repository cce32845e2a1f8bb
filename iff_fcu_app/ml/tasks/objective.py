"""The base class of a task's PyTorch half, and the way to find it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from torch import Tensor

from iff_fcu_app.core.config import SMALL_RESNET, UNET, Settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.model_spec import MONAI_RESNET, ModelSpec
from iff_fcu_app.core.tasks.task import Task

Network = tuple[str, dict[str, Any]]  # a name for timm.create_model or a module:name, and its arguments
SMALL_RESNET_SHAPE = {"layers": [1, 1, 1, 1], "channels": [64, 64, 96, 128]}


class Objective(ABC):
    """Says how a task's model is trained, and what its outputs mean. The model returns one tensor.

    The probes of the audit see any task as a number of units, such as findings or pixels, each of which has
    one right choice. docs/extending.md describes how to write your own.

    Args:
        spec: The model's description.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    @classmethod
    def network(cls, settings: Settings, classes: Sequence[str]) -> Network:
        """Return the network that `model.name` stands for. By default, it has one output for each class."""
        name, arguments = settings.model.name, {"num_classes": len(classes)}
        if ":" in name:
            return name, arguments
        if name == UNET:
            raise InputError(
                f"The model {UNET} is for segmentation. Choose {SMALL_RESNET}, or set data.task."
            )
        if not settings.data.volume_size:
            return ("resnet18", arguments | SMALL_RESNET_SHAPE) if name == SMALL_RESNET else (name, arguments)
        if name != SMALL_RESNET:
            raise InputError(
                f"'{name}' takes no volumes. Choose {SMALL_RESNET}, or your own as module:function."
            )
        return MONAI_RESNET, {
            **arguments,
            "block": "basic",
            "layers": [1, 1, 1, 1],
            "block_inplanes": [16, 32, 64, 96],
            "n_input_channels": settings.data.channels,
            "conv1_t_size": 3,
            "conv1_t_stride": 2,
            "no_max_pool": True,
        }

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the model's output for one image."""
        return (len(self.spec.classes),)

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of a batch's `outputs` for its `targets`, as a scalar."""

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor:
        """Return the predictions that the task scores, given a batch's `outputs`."""

    @abstractmethod
    def logits(self, outputs: Tensor) -> Tensor:
        """Return the logits in a batch's `outputs`, in the shape (n, units, choices)."""

    @abstractmethod
    def truth(self, targets: Tensor) -> Tensor:
        """Return each unit's right choice for the `targets`, in the shape (n, units). 0 is the background."""

    def exported(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return an ONNX file's outputs by name. The first runs from 0 to 1, and the last is `outputs`."""
        return {"probabilities": self.predict(outputs).float(), "logits": outputs}

    def wanted_outputs(self, targets: Tensor) -> Tensor:
        """Return what a solved head is to give for the `targets`. Only some built-in tasks have one."""
        raise NotImplementedError

    def warp(self, targets: Tensor, matrices: Tensor) -> Tensor:
        """Return the `targets` of images that have been moved. By default, they stay as they are.

        Args:
            targets: The targets of a batch.
            matrices: For each image, the affine matrix that `torch.nn.functional.affine_grid` would take.
        """
        return targets


def objective_class(task: Task) -> type[Objective]:
    """Return the class that `task` names as its objective, or raise an InputError if that is none."""
    found = resolve_name(task.objective) if isinstance(task.objective, str) else task.objective
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise InputError(f"{type(task).__name__}.objective must extend iff_fcu_app.extend.Objective.")
    if lacking := sorted(found.__abstractmethods__):
        raise InputError(f"{found.__name__} lacks {', '.join(lacking)}. Add that.")
    return found
