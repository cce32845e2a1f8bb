"""Gathers a Strategy's attributes for its checkpoint, and puts them back when a job resumes."""

import inspect
from typing import Any

from flwr.serverapp.strategy import Strategy


def attributes_of(strategy: Strategy) -> dict[str, Any]:
    """Return the attributes of `strategy`, and those of any Strategies that it holds.

    Functions are left out, and so are the attributes that its class lists in `_unsaved`.
    """
    values, inner = {}, {}
    for name, value in vars(strategy).items():
        if name in getattr(strategy, "_unsaved", ()) or _is_code(value):
            continue
        if isinstance(value, Strategy):
            inner[name] = attributes_of(value)
        else:
            values[name] = value
    return {"values": values, "strategies": inner}


def restore(strategy: Strategy, attributes: dict[str, Any]) -> None:
    """Give a new `strategy` the `attributes` that `attributes_of` has returned for an earlier one."""
    vars(strategy).update(attributes["values"])
    for name, inner in attributes["strategies"].items():
        restore(getattr(strategy, name), inner)


def _is_code(value: Any) -> bool:
    """Return whether `value` is a class or a function. A nested one does not count, as it can hold state."""
    return (inspect.isclass(value) or inspect.isroutine(value)) and "<" not in value.__qualname__
