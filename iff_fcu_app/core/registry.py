"""From the name of a method or a training Strategy to its class and its options, ours or the user's."""

import hashlib
import inspect
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, Literal, get_args

from iff_fcu_app import __version__
from iff_fcu_app.core.config import SELECTORS, Section, Settings, options_key, short_name
from iff_fcu_app.core.config_io import checked_options
from iff_fcu_app.core.errors import InputError, describe_unknown, nearest
from iff_fcu_app.core.plugins import ROOT, add_import_path, folder_of, import_user_module
from iff_fcu_app.core.store.files import file_digest

# Named, not imported: `--help` lists them without loading Flower.
METHODS = {
    "auto": "strategies.auto:Auto",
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
STRATEGIES = {"fedavg": "strategies.fedavg:FedAvg", "ffmu": "strategies.ffmu_training:Ffmu"}
# The needs that only a certain training can meet, each with that training's name.
TRAINING_NEEDS = {"ffmu-training": "ffmu"}
# They say who asks and what leaves, and have no say in how the model is made.
NOT_DECIDING = tuple(f"unlearn.{key}" for key in ("accept-changed-data", "reference", "insist", *SELECTORS))

Need = Literal[
    "history", "first-request", "trained-weights", "leaving-site", "public-data", "recovery", "ffmu-training"
]
Role = Literal["method", "strategy"]
BUILT_IN = {"method": METHODS, "strategy": STRATEGIES}
BASES = {"method": "Method", "strategy": "FedAvg"}
COMMON_NAMES = ("strategies", "clients")
_digests: dict[str, str] = {}  # of the user's files, as they were imported
_set_aside: dict[str, ModuleType] = {}  # our modules of those names, while a program's own are in place


def find(role: Role, name: str) -> Any:
    with our_packages_first():
        return resolve_name(BUILT_IN[role][name]) if name in BUILT_IN[role] else _users_class(role, name)


def recorded_method(name: str) -> Any:
    """Return the class whose traits stand for the method `name` in a stored request.

    A user's file may have changed or gone since, so the defaults of the base class stand for it.
    """
    with our_packages_first():
        return resolve_name(METHODS.get(name, "strategies.method:Method"))


def deciding_settings(settings: Settings) -> dict[str, Any]:
    """Return those of `settings` that decide a request's model, by key. A change in one redoes it."""
    name = settings.unlearn.method
    method, own_options = recorded_method(name), f"options.{options_key(name)}."
    deciding = {}
    for key, value in settings.flat().items():
        is_read = key == "unlearn.site" or key.startswith(own_options) or method.depends_on(key, settings)
        if is_read and key not in NOT_DECIDING:
            deciding[key] = value
    return deciding | {"unlearn.method": short_name(name)}


def with_options(settings: Settings, role: Role, name: str) -> Settings:
    """With all of its options spelt out, so that the record shows them, and a new default changes no run."""
    key = options_key(name)
    table = checked_options(find(role, name).Options, key, settings.options.get(key, {}))
    return settings.model_copy(update={"options": settings.options | ({key: table} if table else {})})


def check_tables(settings: Settings, stored: Collection[str] | None) -> None:
    """A table under `options` must have a use. A new run, with none `stored`, may keep one for later."""
    own = {
        options_key(n) for n in (settings.unlearn.method, settings.train.strategy, *settings.compare.methods)
    }
    known = list(dict.fromkeys([*sorted(own), *METHODS]))
    for key in sorted(settings.options.keys() - own):
        if key in METHODS:
            with_options(settings, "method", key)
        elif nearest(key, known) if stored is None else key not in stored:
            raise InputError(f"options.{key}: {describe_unknown('method', key, known)}")


def code_digest(role: Role, name: str) -> str | None:
    """Of the user's file, so that a result does not outlive an edit."""
    if name in BUILT_IN[role]:
        return None
    find(role, name)
    module = sys.modules[short_name(name).partition(":")[0]]
    return _digests.get(getattr(module, "__file__", ""))  # a notebook has no file


@cache
def built_in_digest() -> str:
    """Of the release and its methods' code, so that no trial outlives a change of either."""
    files = sorted(
        file
        for part in (*COMMON_NAMES, "iff_fcu_app/core", "iff_fcu_app/ml", "iff_fcu_app/audit")
        for file in (ROOT / part).rglob("*.py")
    )
    texts = [__version__, *(file.read_text(encoding="utf-8") for file in files)]
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def _users_class(role: Role, name: str) -> Any:
    if not (parts := re.fullmatch(r"(\w[\w.-]*):(\w+)", short_name(name))):
        raise InputError(
            f"{describe_unknown(role, name, BUILT_IN[role])} Name your own as my_file.py:MyClass."
        )
    add_import_path(folder := folder_of(name))
    if not (module := import_user_module(parts[1])):
        place = f"in {folder}" if folder else "in the working folder or installed"
        raise InputError(
            f"There is no module '{parts[1]}' {place}, for the {role} {parts[0]}. Give its path, as in "
            f"{'--method ' if role == 'method' else '--set train.strategy='}FOLDER/{parts[1]}.py:{parts[2]}."
        )
    file = getattr(module, "__file__", None) or parts[1]
    if folder and not Path(file).resolve().is_relative_to(Path(folder).resolve()):
        raise InputError(f"The name '{parts[1]}' is taken by {file}. Give your file another name.")
    # A notebook outlives an edit, and must see what Flower's new processes will.
    if Path(file).is_file() and _digests.setdefault(file, now := file_digest(Path(file))) != now:
        del sys.modules[parts[1]], _digests[file]
        return _users_class(role, name)
    found = {n: c for n, c in vars(module).items() if inspect.isclass(c) and getattr(c, "role", "") == role}
    found = {n: c for n, c in found.items() if n == c.__name__ != BASES[role]}
    if parts[2] not in found:
        raise InputError(
            f"{file} has no class '{parts[2]}' that extends iff_fcu_app.extend.{BASES[role]}. "
            + (f"It has {', '.join(found)}." if found else "Add one.")
        )
    return _checked(found[parts[2]])


def _checked(kind: Any) -> Any:
    name = kind.__name__
    if options_key(name) in METHODS | STRATEGIES:
        raise InputError(
            f"{name} would share its options with the built-in '{options_key(name)}'. Rename the class."
        )
    if inspect.isabstract(kind):
        raise InputError(f"{name} lacks {', '.join(sorted(kind.__abstractmethods__))}(). Add it.")
    if not (inspect.isclass(kind.Options) and issubclass(kind.Options, Section)):
        raise InputError(f"{name}.Options must extend iff_fcu_app.extend.Section.")
    if not isinstance(needs := getattr(kind, "needs", ()), tuple | list | set | frozenset):
        raise InputError(f"{name}.needs must be a tuple, such as () or ('history',), with the comma.")
    for need in set(needs).difference(get_args(Need)):
        raise InputError(f"{name}.needs: {describe_unknown('need', need, get_args(Need))}")
    return kind


@contextmanager
def our_packages_first() -> Iterator[None]:
    """A program that calls the commands may have a `strategies` or `clients` package, and keeps it."""
    specs = (find_spec(name) for name in COMMON_NAMES)
    if all(spec and spec.origin and Path(spec.origin).parents[1] == ROOT for spec in specs):
        yield
        return

    def unload() -> dict[str, Any]:
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in COMMON_NAMES}

    theirs = unload()
    sys.modules.update(_set_aside)
    sys.path.insert(0, str(ROOT))
    try:
        yield
    finally:
        sys.path.remove(str(ROOT))
        _set_aside.update(unload())
        sys.modules.update(theirs)
