"""A user's own architecture, named as module:function."""

import re
from typing import Any

from torch import Tensor, nn

from iff_fcu_app.core.user_code import failing_clearly, imported
from iff_fcu_app.errors import InputError

NAME = re.compile(r"(?P<module>[\w.-]+?)(?:\.py)?:(?P<function>\w+)")


def create(name: str, arguments: dict[str, Any]) -> nn.Module:
    if not (parts := NAME.fullmatch(name)):
        raise InputError(
            f"model.name = '{name}' is not of the form module:function, as in my_model:build. "
            "The module's folder goes in model.path."
        )
    if not (module := imported(parts["module"])):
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
    with failing_clearly(call):
        model = function(**arguments)
    if not isinstance(model, nn.Module):
        raise InputError(f"{call} returned {type(model).__name__}. It must return a torch.nn.Module.")
    return model


def features_and_logits(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Features are the input of the last linear or convolutional layer to run, averaged over positions."""
    last: list[Tensor] = []

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        last[:] = [inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]]

    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    hooks = [layer.register_forward_pre_hook(keep) for layer in layers]
    try:
        logits = model(images)
    finally:
        for hook in hooks:
            hook.remove()
    if not last:
        raise InputError("The model runs no Linear or Conv2d layer. Give it one as its classifier.")
    return last[0].reshape(len(images), -1, last[0].shape[-1]).mean(1), logits
