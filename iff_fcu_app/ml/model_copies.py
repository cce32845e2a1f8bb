"""Copies a model many times. A worker needs a new one for every message."""

import inspect
import io
import pickle
from typing import Any

from torch import Tensor, nn


class ModelCopier:
    """Makes what `copy.deepcopy` would make of `model`, in a fraction of the time.

    The model's structure is pickled once, without its tensors and its functions.
    """

    def __init__(self, model: nn.Module) -> None:
        self._set_aside: dict[int, Any] = {}
        file = io.BytesIO()
        pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": self._persistent_id})
        pickler(file).dump(model)
        self._structure = file.getvalue()

    def copy(self) -> nn.Module:
        """Return a new copy of the model."""
        values = {key: _copy_of(value) for key, value in self._set_aside.items()}
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": values.__getitem__})
        model: nn.Module = unpickler(io.BytesIO(self._structure)).load()
        return model

    def _persistent_id(self, value: Any) -> int | None:
        if not (isinstance(value, Tensor) or inspect.isfunction(value) or inspect.isclass(value)):
            return None
        self._set_aside[id(value)] = value
        return id(value)


def _copy_of(value: Any) -> Any:
    if isinstance(value, nn.Parameter):
        return nn.Parameter(value.detach().clone(), value.requires_grad)
    return value.clone() if isinstance(value, Tensor) else value
