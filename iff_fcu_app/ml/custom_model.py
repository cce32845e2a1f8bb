"""Builds a user's own architecture, which `model.name` gives as module:function."""

import re
from typing import Any

from torch import nn

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.plugins import explaining_errors, import_user_module

NAME = re.compile(r"(?P<module>[\w.-]+?)(?:\.py)?:(?P<function>\w+)")


def create(name: str, arguments: dict[str, Any]) -> nn.Module:
    """Call the user's function `name` with the keyword `arguments`, and return the model that it builds.

    Raises:
        InputError: The function cannot be found, fails, or does not return a module.
    """
    parts = NAME.fullmatch(name)
    if not parts:
        raise InputError(
            f"model.name = '{name}' is not of the form module:function, as in my_model:build. "
            "The module's folder goes in model.path."
        )
    module = import_user_module(parts["module"])
    if not module:
        raise InputError(
            f"model.name = '{name}', but there is no module '{parts['module']}'. "
            "Install it, or name its folder with --set model.path=FOLDER."
        )
    function = getattr(module, parts["function"], None)
    if not callable(function):
        file = getattr(module, "__file__", None) or parts["module"]
        raise InputError(
            f"{file} has no function '{parts['function']}'. "
            "Correct model.name or, if that file is not yours, give your module another name."
        )
    call = f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
    with explaining_errors(call):
        model = function(**arguments)
    if not isinstance(model, nn.Module):
        raise InputError(f"{call} returned {type(model).__name__}. It must return a torch.nn.Module.")
    return model
