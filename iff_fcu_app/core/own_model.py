"""A user's own architecture, named as module:function."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from iff_fcu_app.errors import InputError

NAME = re.compile(r"(?P<module>[\w.-]+?)(?:\.py)?:(?P<function>\w+)")


def look_in(folder: str) -> None:
    """Last on the path, so that the user's other files cannot stand in for a library."""
    if folder and folder not in sys.path:
        sys.path.append(folder)
        invalidate_caches()


def create(name: str, arguments: dict[str, Any]) -> nn.Module:
    if not (parts := NAME.fullmatch(name)):
        raise InputError(
            f"model.name = '{name}' is not of the form module:function, as in my_model:build. "
            "The module's folder goes in model.path."
        )
    with failing_clearly(f"Importing '{parts['module']}'"):
        try:
            module = import_module(parts["module"])
        except ModuleNotFoundError as error:
            if not f"{parts['module']}.".startswith(f"{error.name}."):
                raise
            raise InputError(
                f"model.name = '{name}', but there is no module '{parts['module']}'. "
                "Install it, or name its folder with --set model.path=FOLDER."
            ) from None
    if not callable(function := getattr(module, parts["function"], None)):
        raise InputError(
            f"{getattr(module, '__file__', None) or parts['module']} has no function '{parts['function']}'. "
            "Correct model.name or, if that file is not yours, give your module another name."
        )
    call = f"{name}(num_classes={arguments['num_classes']})"
    with failing_clearly(call):
        model = function(**arguments)
    if not isinstance(model, nn.Module):
        raise InputError(f"{call} returned {type(model).__name__}. It must return a torch.nn.Module.")
    return model


@contextmanager
def failing_clearly(action: str, remedy: str = "Mend that, and try again.") -> Iterator[None]:
    """Runs the user's code. What it prints stays out of stdout, which holds our results."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128:
            raise  # a signal
        frames = traceback.extract_tb(error.__traceback__)
        library = (sys.prefix, sys.base_prefix, str(Path(__file__).parent), "<")
        theirs = [frame for frame in frames if not frame.filename.startswith(library)]
        where = f" in line {theirs[-1].lineno} of {theirs[-1].filename}" if theirs else ""
        raise InputError(f"{action} failed{where}: {type(error).__name__}: {error}. {remedy}") from None


def features(model: nn.Module, images: Tensor) -> Tensor:
    """What the last linear or convolutional layer to run receives, averaged over any positions."""
    last: list[Tensor] = []

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        last[:] = [inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]]

    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    hooks = [layer.register_forward_pre_hook(keep) for layer in layers]
    try:
        model(images)
    finally:
        for hook in hooks:
            hook.remove()
    if not last:
        raise InputError("The model runs no Linear or Conv2d layer. Give it one as its classifier.")
    return last[0].reshape(len(images), -1, last[0].shape[-1]).mean(1)
