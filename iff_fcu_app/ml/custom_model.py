"""A user's own architecture, named as module:function."""

import re
from typing import Any

from torch import nn

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.plugins import explaining_errors, import_user_module

NAME = re.compile(r"(?P<module>[\w.-]+?)(?:\.py)?:(?P<function>\w+)")


def create(name: str, arguments: dict[str, Any]) -> nn.Module:
    if not (parts := NAME.fullmatch(name)):
        raise InputError(
            f"model.name = '{name}' is not of the form module:function, as in my_model:build. "
            "The module's folder goes in model.path."
        )
    if not (module := import_user_module(parts["module"])):
        raise InputError(
            f"model.name = '{name}', but there is no module '{parts['module']}'. "
            "Install it, or name its folder with --set model.path=FOLDER."
        )
    if not callable(function := getattr(module, parts["function"], None)):
        raise InputError(
            f"{getattr(module, '__file__', None) or parts['module']} has no function '{parts['function']}'. "
            "Correct model.name or, if that file is not yours, give your module another name."
        )
    call = f"{name}(num_classes={arguments['num_classes']})"
    with explaining_errors(call):
        model = function(**arguments)
    if not isinstance(model, nn.Module):
        raise InputError(f"{call} returned {type(model).__name__}. It must return a torch.nn.Module.")
    return model
