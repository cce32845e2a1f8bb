"""Keeps a real site from importing a module that it has not approved, whatever a message names."""

from importlib.machinery import PathFinder
from importlib.util import find_spec
from os.path import realpath

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import CallHeader
from iff_fcu_app.runtime.node_config import NodeConfig


def check_approved(node: NodeConfig, settings: Settings, header: CallHeader) -> None:
    """Raise an InputError unless all code that a call names is iff-fcu's own, or has the site's approval.

    Args:
        node: The site's own settings.
        settings: The job's settings as they hold at the site.
        header: The call's header.
    """
    models = [header.spec.backbone.architecture] if header.spec and header.spec.is_own else []
    tasks = [settings.data.task, *([header.spec.task] if header.spec else [])]
    # For each kind of name, the packages that hold nothing else than code of that kind.
    kinds = [
        ([header.client], ("clients.",)),
        (settings.train.mods, ("flwr.clientapp.mod.",)),
        (models, ("torchvision.models.", "timm.models.")),
        ([*tasks, *settings.compare.metrics, *([] if node.data_format else [settings.data.format])], ()),
    ]
    for names, built_in in kinds:
        for name in names:
            module, is_own, _ = name.partition(":")
            module = module.removesuffix(".py")
            if is_own and not (f"{module}.".startswith(built_in) or _is_approved(node, module)):
                raise InputError(
                    f"It lacks the module '{module}', or has not approved it. Put a copy in the code-path of "
                    "its node config or, if the module is installed there, name it in approved-code."
                )


def _is_approved(node: NodeConfig, module: str) -> bool:
    """Return whether the site has named `module`, or has put it into its code-path."""
    package = module.partition(".")[0]
    if any(f"{module}.".startswith(f"{name}.") for name in node.approved_code.split()):
        return True
    own = PathFinder.find_spec(package, [node.code_path]) if node.code_path else None
    # An installed module of the same name would be imported in its place.
    found = find_spec(package) if own else None
    return bool(own and found and realpath(found.origin or "") == realpath(own.origin or ""))
