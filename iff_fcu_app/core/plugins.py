"""Finds and runs the user's own Python files: a model, a method or a training Strategy."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType

from iff_fcu_app.core.errors import InputError

ROOT = Path(__file__).parents[2]
PACKAGES = ("iff_fcu_app", "strategies", "clients")


def folder_of(name: str) -> str:
    """Of FOLDER/module:Class. Empty for an installed module."""
    return name.rpartition("/")[0]


def add_import_path(folder: str) -> None:
    """Last on the path, so that the user's other files cannot stand in for a library."""
    if folder and folder not in sys.path:
        sys.path.append(folder)
        invalidate_caches()


def import_user_module(module: str) -> ModuleType | None:
    """None if there is no such module."""
    with explaining_errors(f"Importing '{module}'"):
        try:
            return import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            return None


@contextmanager
def explaining_errors(action: str, remedy: str = "Mend that, and try again.") -> Iterator[None]:
    """Runs the user's code. What it prints stays out of stdout, which holds our results."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128:
            raise  # a signal
        where = where_in_user_code(error)
        raise InputError(f"{action} failed{where}: {type(error).__name__}: {error}. {remedy}") from None


def where_in_user_code(error: BaseException) -> str:
    library = (sys.prefix, sys.base_prefix, *(f"{ROOT / package}/" for package in PACKAGES), "<")
    theirs = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(library)]
    return f" in line {theirs[-1].lineno} of {theirs[-1].filename}" if theirs else ""
