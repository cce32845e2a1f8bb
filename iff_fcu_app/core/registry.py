"""Finds the class and the options of a method or a training Strategy by its name, built-in or a user's."""

import hashlib
import inspect
import re
import sys
from collections.abc import Collection
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, Literal, get_args

from iff_fcu_app import __version__
from iff_fcu_app.core.config import SELECTORS, Section, Settings, options_key, short_name
from iff_fcu_app.core.config_io import checked_options
from iff_fcu_app.core.errors import InputError, describe_unknown, nearest
from iff_fcu_app.core.plugins import (
    COMMON_NAMES,
    ROOT,
    add_import_path,
    folder_of,
    import_user_module,
    our_packages_first,
)
from iff_fcu_app.core.store.files import file_digest

# The classes are named and not imported, so that `--help` can list the methods without loading Flower.
METHODS = {
    "auto": "strategies.auto:Auto",
    "exact": "strategies.exact:Exact",
    "ledger": "strategies.ledger:Ledger",
    "iff-fcu": "strategies.iff_fcu:IffFcu",
    "fcu": "strategies.fcu:Fcu",
    "federaser": "strategies.federaser:FedEraser",
    "fukd": "strategies.fukd:Fukd",
    "upga": "strategies.upga:Upga",
    "mode": "strategies.mode:MoDe",
    "ffmu": "strategies.ffmu:Ffmu",
    "not": "strategies.negation:NoT",
    "puf": "strategies.puf:Puf",
    "fedquit": "strategies.fedquit:FedQuit",
    "fedosd": "strategies.fedosd:FedOsd",
    "finetune": "strategies.finetune:Finetune",
    "scratch": "strategies.scratch:Scratch",
    "retrain": "strategies.retrain:Retrain",
}
STRATEGIES = {
    "fedavg": "strategies.fedavg:FedAvg",
    "ffmu": "strategies.ffmu_training:Ffmu",
    "ridge": "strategies.ridge:Ridge",
}
# These names were free in the first release, so a user's class may have them, and its options too.
NOT_RESERVED = ("exact", "ridge")
RESERVED_METHODS = [name for name in METHODS if name not in NOT_RESERVED]
# The needs that only a certain training can meet, each with that training's name.
TRAINING_NEEDS = {"ffmu-training": "ffmu"}
# These keys say who asks and what leaves. They have no effect on how the model is made.
OF_ONE_REQUEST = ("reference", "received", "retrain-by", "insist", "hold", "fall-back")
NOT_DECIDING = tuple(f"unlearn.{key}" for key in ("accept-changed-data", *OF_ONE_REQUEST, *SELECTORS))

Need = Literal[
    "history",
    "first-request",
    "trained-weights",
    "leaving-site",
    "retain-data",
    "public-data",
    "recovery",
    "ffmu-training",
]
Role = Literal["method", "strategy"]
BUILT_IN = {"method": METHODS, "strategy": STRATEGIES}
BASES = {"method": "Method", "strategy": "FedAvg"}
NAME = r"(\w[\w.-]*):(\w+)"  # a user's module, and a class or function in it
_digests: dict[str, str] = {}  # the digest that each of the user's files had when it was imported


def find(role: Role, name: str) -> Any:
    """Return the class of the method or training Strategy `name`. `role` says which of the two it is.

    Raises:
        InputError: The name is unknown, or a user's class cannot be imported or is not valid.
    """
    with our_packages_first():
        if name in BUILT_IN[role]:
            return resolve_name(BUILT_IN[role][name])
        return _user_class(role, name)


def recorded_method(name: str) -> Any:
    """Return the class whose traits stand for the method `name` in a stored request.

    A user's file may have changed or gone since, so the defaults of the base class stand for it.
    """
    with our_packages_first():
        return resolve_name(METHODS.get(name, "strategies.method:Method"))


def deciding_settings(settings: Settings) -> dict[str, Any]:
    """Return those of `settings` that decide a request's model, by key. A change in one redoes it."""
    name = settings.unlearn.method
    method = recorded_method(name)
    its_options = f"options.{options_key(name)}."
    deciding = {}
    for key, value in settings.flat().items():
        is_read = key == "unlearn.site" or key.startswith(its_options) or method.depends_on(key, settings)
        if is_read and key not in NOT_DECIDING:
            deciding[key] = value
    return deciding | {"unlearn.method": short_name(name)}


def with_options(settings: Settings, role: Role, name: str) -> Settings:
    """Return settings in which every option of a method or a Strategy is validated and spelt out.

    The record then shows all the options, and a new default changes no stored run.

    Args:
        settings: The settings, with the options that the user gave.
        role: Whether `name` is a method or a training Strategy.
        name: The name of the class whose options to fill in.
    """
    return with_table(settings, name, find(role, name).Options)


def with_table(settings: Settings, name: str, kind: type[Section]) -> Settings:
    """Return `settings` with the options of the class `name` validated and spelt out, as `kind` has them."""
    key = options_key(name)
    table = checked_options(kind, key, settings.options.get(key, {}))
    options = dict(settings.options)
    if table:
        options[key] = table
    return settings.model_copy(update={"options": options})


def check_tables(settings: Settings, stored: Collection[str] | None) -> None:
    """Check the tables under `options` that the job does not use, and refuse those that look like slips.

    Args:
        settings: The job's settings.
        stored: The keys of the tables that the run has already, or None for a new run. A new run may keep an
            unknown table for a later method, unless its key is close to a known name.
    """
    names_in_use = (
        settings.unlearn.method,
        settings.train.strategy,
        *settings.train.mods,
        *settings.compare.methods,
    )
    in_use = {options_key(name) for name in names_in_use}
    known = list(dict.fromkeys([*sorted(in_use), *RESERVED_METHODS]))
    for key in sorted(settings.options.keys() - in_use):
        if key in RESERVED_METHODS:
            with_options(settings, "method", key)  # this validates the table
            continue
        is_slip = bool(nearest(key, known)) if stored is None else key not in stored
        if is_slip:
            raise InputError(f"options.{key}: {describe_unknown('method', key, known)}")


def code_digest(role: Role, name: str) -> str | None:
    """Return the SHA-256 of the user's file that defines a class, so that no result outlives an edit.

    Args:
        role: Whether the class is a method or a training Strategy.
        name: The class's name in the settings.

    Returns:
        The digest, or None if the class is built in, is Flower's or has no file.
    """
    if name in BUILT_IN[role] or name.startswith("flwr."):
        return None
    find(role, name)
    return digest_of(name)


def digest_of(name: str) -> str | None:
    """Return the SHA-256 that the file of the user's class or function `name` had at its last import."""
    module = sys.modules[short_name(name).partition(":")[0]]
    return _digests.get(getattr(module, "__file__", ""))  # a notebook has no file


@cache
def built_in_digest() -> str:
    """Return a digest of the version and the methods' code, so that no trial outlives a change in them."""
    files: list[Path] = []
    for folder in (*COMMON_NAMES, "iff_fcu_app/core", "iff_fcu_app/ml", "iff_fcu_app/audit"):
        files += (ROOT / folder).rglob("*.py")
    texts = [__version__, *(file.read_text(encoding="utf-8") for file in sorted(files))]
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def user_object(kind: str, name: str, flag: str) -> Any:
    """Import and return the function or class that a user has named as FOLDER/module:name.

    Args:
        kind: What it is, such as "metric", for a message.
        name: Its name in the settings.
        flag: How a command names it, such as "--metric ", for a message.
    """
    match = re.fullmatch(NAME, short_name(name))
    if not match:
        raise InputError(f"Cannot read the {kind} '{name}'. Name it as my_file.py:name, or as module:name.")
    with our_packages_first():
        module, file = _import_latest(kind, flag, folder_of(name), *match.groups())
    found = getattr(module, match[2], None)
    if not callable(found):
        raise InputError(f"{file} has no function or class '{match[2]}'. Check the {kind}'s name.")
    return found


def _user_class(role: Role, name: str) -> Any:
    """Import, check and return the class that a user has named as FOLDER/module:Class."""
    match = re.fullmatch(NAME, short_name(name))
    if not match:
        hint = ", or one of Flower's as flwr.serverapp.strategy:FedAdam" if role == "strategy" else ""
        raise InputError(
            f"{describe_unknown(role, name, BUILT_IN[role])} Name your own as my_file.py:MyClass{hint}."
        )
    module_name, class_name = match.groups()
    flag = "--method " if role == "method" else "--set train.strategy="
    module, file = _import_latest(role, flag, folder_of(name), module_name, class_name)
    found = getattr(module, class_name, None)
    if role == "strategy" and inspect.isclass(found) and getattr(found, "role", role) == role:
        training = resolve_name("strategies.flower:as_training")(found)
        if training not in (None, found):  # it is one of Flower's Strategies, or extends one
            _check_class(training, module_name.startswith("flwr."))
            return training
    classes = _classes_with_role(module, role)
    if class_name not in classes:
        if module_name.startswith("flwr."):
            raise InputError(describe_unknown(role, class_name, getattr(module, "__all__", ())))
        hint = f"It has {', '.join(classes)}." if classes else "Add one."
        raise InputError(
            f"{file} has no class '{class_name}' that extends iff_fcu_app.extend.{BASES[role]}. {hint}"
        )
    _check_class(classes[class_name])
    return classes[class_name]


def _import_latest(kind: str, flag: str, folder: str, module_name: str, name: str) -> tuple[ModuleType, str]:
    """Return a user's module and its file. The module is imported anew if the file has been edited."""
    add_import_path(folder)
    module = import_user_module(module_name)
    if not module:
        place = f"in {folder}" if folder else "in the working folder or installed"
        raise InputError(
            f"There is no module '{module_name}' {place}, for the {kind} {module_name}:{name}. "
            f"Give its path, as in {flag}FOLDER/{module_name}.py:{name}."
        )
    file = getattr(module, "__file__", None) or module_name
    if folder and not Path(file).resolve().is_relative_to(Path(folder).resolve()):
        raise InputError(f"The name '{module_name}' is taken by {file}. Give your file another name.")
    if Path(file).is_file():
        digest = file_digest(Path(file))
        # A notebook's process outlives an edit, and must see the code that Flower's new processes will see.
        if _digests.setdefault(file, digest) != digest:
            del sys.modules[module_name], _digests[file]
            return _import_latest(kind, flag, folder, module_name, name)
    return module, file


def _classes_with_role(module: ModuleType, role: Role) -> dict[str, Any]:
    """Return the module's classes of that role by name, except for aliases and our own classes."""
    classes = {}
    for name, value in vars(module).items():
        has_role = inspect.isclass(value) and getattr(value, "role", "") == role
        if has_role and name == value.__name__ and not value.__module__.startswith("strategies."):
            classes[name] = value
    return classes


def _check_class(user_class: Any, is_flowers: bool = False) -> None:
    """Raise an InputError if a user's method or Strategy is incomplete, or declares something wrongly."""
    name = user_class.__name__
    if not is_flowers and options_key(name) in (METHODS | STRATEGIES).keys() - NOT_RESERVED:
        raise InputError(
            f"{name} would share its options with the built-in '{options_key(name)}'. Rename the class."
        )
    if inspect.isabstract(user_class):
        raise InputError(f"{name} lacks {', '.join(sorted(user_class.__abstractmethods__))}(). Add it.")
    if not (inspect.isclass(user_class.Options) and issubclass(user_class.Options, Section)):
        raise InputError(f"{name}.Options must extend iff_fcu_app.extend.Section.")
    needs = getattr(user_class, "needs", ())
    if not isinstance(needs, tuple | list | set | frozenset):
        raise InputError(f"{name}.needs must be a tuple, such as () or ('history',), with the comma.")
    if not isinstance(getattr(user_class, "tasks", ()), tuple | list | set | frozenset):
        raise InputError(f"{name}.tasks must be a tuple, such as ('segmentation',), with the comma.")
    if unknown := list(set(needs).difference(get_args(Need))):
        raise InputError(f"{name}.needs: {describe_unknown('need', unknown[0], get_args(Need))}")
