"""Turns what a Strategy or a client keeps between rounds into bytes, and back.

It is a pickle that may name only the classes below, so that reading a run folder runs no code from it.
"""

import inspect
import io
import pickle
import sys
from importlib import import_module
from typing import Any

NAMES_BY_MODULE = {
    "builtins": "bool complex dict float int list range set slice str tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "flwr.app": "Array ArrayRecord ConfigRecord MetricRecord",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "numpy.random._pcg64": "PCG64",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    __name__: "_tensor",
}
KINDS = "numbers, texts, arrays, tensors, Flower's records, and lists and dictionaries of those"


class UnsavableError(Exception):
    """A value is of none of the `KINDS`. The message is the name of its class."""


def dump(state: object) -> bytes:
    """Return `state` as bytes, or raise an UnsavableError."""
    file = io.BytesIO()
    try:
        _Pickler(file, protocol=5).dump(state)
    except (TypeError, pickle.PicklingError) as error:
        raise UnsavableError(str(error)) from None
    return file.getvalue()


def load(data: bytes) -> Any:
    """Return the state that `dump` has turned into `data`."""
    return _Unpickler(io.BytesIO(data)).load()


def _is_allowed(module: str, name: str) -> bool:
    if module.startswith("flwr."):  # its records are defined in inner modules, which may move
        module = "flwr.app"
    return name in NAMES_BY_MODULE.get(module, "").split()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Refuse a `value` that could not be read again, and take tensors and Flower's records apart."""
        if inspect.isclass(value) or inspect.isroutine(value):
            if not _is_allowed(str(value.__module__), value.__name__):
                raise UnsavableError(value.__name__)
            return NotImplemented
        kind = type(value)
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return _tensor, (value.detach().cpu().numpy(), str(value.device))
        if kind.__module__.startswith("flwr.") and _is_allowed(kind.__module__, kind.__name__):
            if kind.__name__ == "Array":
                return kind, (value.dtype, value.shape, value.stype, value.data)
            return kind, (dict(value),)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Return the class `name` of `module`, if it is allowed."""
        if not _is_allowed(module, name):
            raise ValueError(f"{module}.{name} is not allowed in a state.")
        return super().find_class("flwr.app" if module.startswith("flwr.") else module, name)


def _tensor(array: Any, device: str) -> Any:
    return import_module("torch").tensor(array, device=device)
