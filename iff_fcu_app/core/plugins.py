"""Finds and runs the user's own Python files: a model, a method or a training Strategy.

It also keeps the user's packages from standing in for ours.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from iff_fcu_app.core.errors import InputError

ROOT = Path(__file__).parents[2]
COMMON_NAMES = ("strategies", "clients")  # our packages whose names another program may use too
PACKAGES = ("iff_fcu_app", *COMMON_NAMES)
_set_aside: dict[str, ModuleType] = {}  # our modules of those names, while a program's own are in place


def folder_of(name: str) -> str:
    """Return the folder in a `name` of the form FOLDER/module:Class. It is empty for an installed module."""
    return name.rpartition("/")[0]


def add_import_path(folder: str) -> None:
    """Make the modules in `folder` importable.

    The folder goes last on the import path, so that the user's other files cannot stand in for a library.
    """
    if folder and folder not in sys.path:
        sys.path.append(folder)
        invalidate_caches()


def import_user_module(module: str) -> ModuleType | None:
    """Import and return a user's `module`, or return None if there is no such module.

    Raises:
        InputError: The module exists, but its import fails.
    """
    with explaining_errors(f"Importing '{module}'"):
        try:
            return import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # what is missing is something that the module imports
            return None


@contextmanager
def explaining_errors(action: str, remedy: str = "Mend that, and try again.") -> Iterator[None]:
    """Run a user's code in the block, and turn its errors into an InputError that names the line.

    What the code prints goes to stderr, because stdout holds our results.

    Args:
        action: What the block does, to begin the message, as in "Importing 'npo'".
        remedy: The sentence that ends the message.
    """
    try:
        with redirect_stdout(sys.stderr):
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128:
            raise  # a signal has stopped the job, which is no fault of the user's code
        where = where_in_user_code(error)
        raise InputError(f"{action} failed{where}: {type(error).__name__}: {error}. {remedy}") from None


def where_in_user_code(error: BaseException) -> str:
    """Return " in line N of FILE" for the last line of a user's code that `error` passed, or else ""."""
    library_prefixes = (sys.prefix, sys.base_prefix, *(f"{ROOT / package}/" for package in PACKAGES), "<")
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(library_prefixes)]
    if not user_frames:
        return ""
    return f" in line {user_frames[-1].lineno} of {user_frames[-1].filename}"


@contextmanager
def our_packages_first() -> Iterator[None]:
    """Make `strategies` and `clients` mean our packages within the block.

    A program that calls the commands may have its own packages of those names. It gets them back afterwards.
    """
    if all(_is_ours(package) for package in COMMON_NAMES):
        yield
        return

    callers_modules = _unload_common_names()
    sys.modules.update(_set_aside)
    sys.path.insert(0, str(ROOT))
    try:
        yield
    finally:
        sys.path.remove(str(ROOT))
        _set_aside.update(_unload_common_names())
        sys.modules.update(callers_modules)


def _is_ours(package: str) -> bool:
    """Return whether an import of `package` would find ours."""
    spec = find_spec(package)
    if spec is None or not spec.origin:
        return False
    return Path(spec.origin).parents[1] == ROOT


def _unload_common_names() -> dict[str, ModuleType]:
    """Take `strategies`, `clients` and their submodules out of sys.modules, and return them by name."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in COMMON_NAMES]
    return {name: sys.modules.pop(name) for name in names}
