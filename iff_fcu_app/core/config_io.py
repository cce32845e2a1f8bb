"""Reads settings from a preset or a TOML file, and applies `section.key=value` overrides."""

import os
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from iff_fcu_app.core.config import Section, Settings
from iff_fcu_app.core.errors import InputError, describe_unknown

PRESET_FOLDER = Path(__file__).resolve().parents[2] / "conf"
PRESETS = ("digits", "isic2018", "isic2018-cpu", "rsna-ich", "rsna-ich-cpu")
MAX_FILE_BYTES = 2**20
PATH_KEYS = {
    "data": ("path",),
    "model": ("path", "checkpoint", "downgraded"),
    "unlearn": ("public-path", "images"),
}
CLASS_KEYS = {"unlearn": "method", "train": "strategy", "compare": "methods"}
DIGITS_PUBLIC_SHARE = 0.1

Table = TypeVar("Table", bound=Section)


def typed_path(text: str | Path) -> Path:
    """With ~ expanded. Path.expanduser would raise on a slip such as ~runs."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def load_settings(conf: str | Path, overrides: Iterable[str] = ()) -> Settings:
    """`conf` is a preset's name or a TOML file."""
    settings = apply_overrides(_read_conf(str(conf)), overrides)
    # Not in the demo's preset, which would bring it to real data, nor a default, which stored runs would get.
    if settings.data.format == "digits" and "public_share" not in settings.sites.model_fields_set:
        return settings.changed("sites", public_share=DIGITS_PUBLIC_SHARE)
    return settings


def apply_overrides(table: dict[str, Any], overrides: Iterable[str]) -> Settings:
    for override in overrides:
        table = _merged(table, _parse_override(override))
    try:
        return Settings.model_validate(_with_model_path(table, Path.cwd()))
    except ValidationError as error:
        raise InputError("\n".join(_explain(fault) for fault in error.errors())) from None


def checked_options(kind: type[Section], name: str, table: dict[str, Any]) -> dict[str, Any]:
    """The table options.`name`, in the types of `kind` and with its defaults."""
    try:
        return kind.model_validate(table).model_dump(mode="json", by_alias=True, exclude_none=True)
    except ValidationError as error:
        faults = (_explain(fault, kind, f"options.{name}.") for fault in error.errors())
        raise InputError("\n".join(faults)) from None


def validate_table(kind: type[Table], table: dict[str, Any], source: object) -> Table:
    """A deployment's own settings, which `--set` does not reach."""
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        faults = (
            f"{fault['loc'][0]} is missing. Add it." if fault["type"] == "missing" else _explain(fault, kind)
            for fault in error.errors()
        )
        raise InputError("\n".join(f"{source}: {fault}" for fault in faults)) from None


def locate_class(name: str, folder: Path) -> str:
    """FOLDER/module:Class, if the module is a file of the user's. Other names stay as they are."""
    file, colon, attribute = name.strip().replace("\\", "/").rpartition(":")
    if not colon or not file.isprintable():
        return name
    path = Path(os.path.normpath(folder / typed_path(file.removesuffix(".py"))))
    top = path.parent / path.name.partition(".")[0]
    if "/" in file or os.path.isdir(top) or os.path.isfile(f"{top}.py"):  # noqa: PTH112, PTH113
        return f"{path}:{attribute}"
    return f"{path.name}:{attribute}"


def _read_conf(conf: str) -> dict[str, Any]:
    if conf in PRESETS:
        return _read_file(PRESET_FOLDER / f"{conf}.toml")
    path = typed_path(conf)
    if not path.is_file():
        raise InputError(
            f"{describe_unknown('preset', conf, PRESETS)} No settings file has that path either."
        )
    if not (table := _read_file(path)):
        raise InputError(f"{path} holds no settings. Add some, or name a preset: {', '.join(PRESETS)}.")
    if (base := table.pop("extends", None)) is None:
        return table
    if base not in PRESETS:
        raise InputError(f"{path}, key 'extends': {describe_unknown('preset', base, PRESETS)}")
    return _merged(_read_conf(base), table)


def _read_file(path: Path) -> dict[str, Any]:
    folder = path.absolute().parent
    return _with_model_path(_anchored(read_toml(path), folder), folder)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB, the limit for a settings file. Name a TOML file.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, a path with backslashes needs "
            "single ones, and decimals need a point."
        ) from None


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise InputError(f"Cannot read the override '{override}'. Write section.key=value, as in seed=1.")
    # Bare words stay text, and pydantic gives them the setting's type.
    value: Any = text
    if text.startswith(("[", '"', "'")):
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            if not text.startswith("["):
                raise InputError(f"The override '{override}' has unbalanced quotes.") from None
            # The shell has taken the quotes from ["a","b"].
            value = [item.strip() for item in text.strip("[]").split(",")]
    elif key.startswith("options."):  # whose types are not known here
        with suppress(tomllib.TOMLDecodeError):
            if isinstance(number := tomllib.loads(f"value = {text}")["value"], int | float):
                value = number
    for part in reversed(key.split(".")):
        value = {part: value}
    return _anchored(value, Path.cwd())


def _anchored(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make paths absolute: Flower runs the app in another folder."""
    for name, keys in PATH_KEYS.items():
        section = table.get(name)
        for key in keys:
            if isinstance(section, dict) and isinstance(text := section.get(key), str) and text:
                if re.search("[\\0-\\x1f\\ud800-\\udfff]", text):
                    raise InputError(
                        f"{name}.{key} = {text!r} holds a control character. "
                        "Write the path with forward slashes, or in single quotes."
                    )
                path = folder / typed_path(text.replace("\\", "/"))
                # A linked table keeps its place, since its rows are relative to that.
                section[key] = os.path.normpath(Path(os.path.realpath(path.parent)) / path.name)
    for name, key in CLASS_KEYS.items():
        if isinstance(section := table.get(name), dict):
            if isinstance(value := section.get(key), str):
                section[key] = locate_class(value, folder)
            elif isinstance(value, list):
                section[key] = [locate_class(str(each), folder) for each in value]
    return table


def _with_model_path(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A user's module is looked for where it was named, unless model.path says otherwise."""
    model = table.get("model")
    if isinstance(model, dict) and ":" in str(model.get("name")) and not model.get("path"):
        model["path"] = os.path.realpath(folder)
    return table


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged


def _explain(fault: ErrorDetails, root: type[Section] = Settings, prefix: str = "") -> str:
    path = [part for part in fault["loc"] if isinstance(part, str)]
    key, reason = (prefix + ".".join(path)).removesuffix("."), fault["msg"].removeprefix("Value error, ")
    if root is Settings and path[:1] == ["options"]:
        if path[3:] == ["float"]:
            return f"{'.'.join(path[:3])} = {fault['input']} is not valid: it must be a finite number."
        return f"Cannot read {key}. Write options.METHOD.KEY=VALUE, as in options.puf.rate=2."
    if fault["type"] == "extra_forbidden":
        if not (siblings := [prefix + ".".join([*path[:-1], name]) for name in _fields(root, path[:-1])]):
            return f"Unknown setting '{key}'. That method has no options. IFF-FCU's are under 'unlearn'."
        return describe_unknown("setting", key, siblings)
    if fault["type"] == "model_type":
        return f"'{key}' is a section, not a setting. Its keys are: {', '.join(_fields(root, path))}."
    if fault["type"] == "tuple_type":
        reason = "write a list in square brackets, with commas"
    if fault["type"] == "missing":
        if len(path) == len(fault["loc"]):
            return f"{key} has no default. Give it with --set {key}=VALUE."
        reason = "the list is too short"
    if fault["type"].startswith(("greater_than", "less_than")) and len(path) == len(fault["loc"]):
        reason = _valid_range(root, path) or reason
    return f"{key} = {fault['input']!r:.200} is not valid: {reason[0].lower()}{reason[1:]}."


def _fields(root: type[Section], section: list[str]) -> dict[str, Any]:
    model: Any = root.model_fields[section[0].replace("-", "_")].annotation if section else root
    fields: dict[str, Any] = model.model_json_schema()["properties"]
    return fields


def _valid_range(root: type[Section], path: list[str]) -> str:
    schema = _fields(root, path[:-1])[path[-1]]
    words = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most"}
    words["exclusiveMaximum"] = "below"
    bounds = [f"{word} {schema[name]:,}" for name, word in words.items() if name in schema]
    return f"it must be {' and '.join(bounds)}" if bounds else ""
