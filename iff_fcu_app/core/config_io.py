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

from iff_fcu_app.core.config import UNET, Section, Settings
from iff_fcu_app.core.errors import InputError, describe_unknown

PRESET_FOLDER = Path(__file__).resolve().parents[2] / "conf"
PRESETS = (
    "digits",
    "isic2018",
    "isic2018-cpu",
    "rsna-ich",
    "rsna-ich-cpu",
    "digits-exact",
    "isic2018-exact-cpu",
    "rsna-ich-exact-cpu",
    "ham10000-masks-cpu",
    "nih-cpu",
    "hippocampus-cpu",
    "bccd-cpu",
)
MAX_FILE_BYTES = 2**20
# The keys that hold paths, and those that can name a user's own class or function.
PATH_KEYS = {
    "data": ("path", "images", "masks"),
    "model": ("path", "checkpoint", "downgraded"),
    "unlearn": ("public-path", "images"),
}
CLASS_KEYS = (
    ("data", "task"),
    ("data", "format"),
    ("train", "strategy"),
    ("train", "mods"),
    ("unlearn", "method"),
    ("compare", "methods"),
    ("compare", "metrics"),
)
DIGITS_PUBLIC_SHARE = 0.1

Table = TypeVar("Table", bound=Section)


def typed_path(text: str | Path) -> Path:
    """Return the path that a user typed as `text`, with ~ expanded.

    Path.expanduser is not used, because it would raise on a slip such as ~runs.
    """
    return Path(os.path.expanduser(text))  # noqa: PTH111


def load_settings(conf: str | Path, overrides: Iterable[str] = ()) -> Settings:
    """Return the validated settings of a new run.

    Args:
        conf: A preset's name, or the path of a TOML file.
        overrides: Changes to apply on top, each written as "section.key=value".

    Raises:
        InputError: The file cannot be read, or a setting is unknown or invalid.
    """
    settings = apply_overrides(_read_conf(str(conf)), overrides)
    if settings.data.task == "segmentation" and "name" not in settings.model.model_fields_set:
        settings = settings.changed("model", name=UNET)
    if settings.model.freeze:
        settings = _with_frozen_defaults(settings)
    # The demo's public share is set here. In its preset, the share would reach real data that extends the
    # preset. As a default, it would reach stored runs.
    if settings.data.format == "digits" and "public_share" not in settings.sites.model_fields_set:
        return settings.changed("sites", public_share=DIGITS_PUBLIC_SHARE)
    return settings


def _with_frozen_defaults(settings: Settings) -> Settings:
    """Return `settings` with the defaults of a frozen backbone, which sees each image once and as it is."""
    settings = settings.changed("train", rounds=1, augment=())
    if "noise" not in settings.canary.model_fields_set:
        settings = settings.changed("canary", noise=0.0)
    if "method" not in settings.unlearn.model_fields_set:
        settings = settings.changed("unlearn", method="exact")
    return settings


def apply_overrides(table: dict[str, Any], overrides: Iterable[str]) -> Settings:
    """Return the settings in the nested `table`, changed by the "section.key=value" texts in `overrides`.

    Raises:
        InputError: Some settings are unknown or invalid. The message has a line for each.
    """
    for override in overrides:
        table = _merged(table, _parse_override(override))
    try:
        return Settings.model_validate(_with_model_path(table, Path.cwd()))
    except ValidationError as error:
        raise InputError("\n".join(_explain(fault) for fault in error.errors())) from None


def checked_options(kind: type[Section], name: str, table: dict[str, Any]) -> dict[str, Any]:
    """Validate the options of a method or a Strategy, and return them with the defaults filled in.

    Args:
        kind: The `Options` class that declares them.
        name: The table's key under `options`, for messages.
        table: The options that the user gave.
    """
    try:
        return kind.model_validate(table).model_dump(mode="json", by_alias=True, exclude_none=True)
    except ValidationError as error:
        faults = (_explain(fault, kind, f"options.{name}.") for fault in error.errors())
        raise InputError("\n".join(faults)) from None


def validate_table(kind: type[Table], table: dict[str, Any], source: object) -> Table:
    """Validate and return the settings of a deployed server or site, which `--set` does not reach.

    Args:
        kind: The class that declares the settings.
        table: Their values.
        source: Where the values came from, such as a file. Each line of an error starts with it.
    """
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        lines = []
        for fault in error.errors():
            if fault["type"] == "missing":
                lines.append(f"{source}: {fault['loc'][0]} is missing. Add it.")
            else:
                lines.append(f"{source}: {_explain(fault, kind)}")
        raise InputError("\n".join(lines)) from None


def locate_class(name: str, folder: Path) -> str:
    """Return the `name` of a method or a Strategy in a form that does not depend on the working folder.

    A class in a user's file becomes FOLDER/module:Class, where a relative path starts at `folder`. A class in
    an installed module becomes module:Class, and a built-in name stays as it is.
    """
    file, colon, class_name = name.strip().replace("\\", "/").rpartition(":")
    if not colon or not file.isprintable():
        return name
    path = Path(os.path.normpath(folder / typed_path(file.removesuffix(".py"))))
    top_module = path.parent / path.name.partition(".")[0]
    if "/" in file or os.path.isdir(top_module) or os.path.isfile(f"{top_module}.py"):  # noqa: PTH112, PTH113
        return f"{path}:{class_name}"
    return f"{path.name}:{class_name}"


def _read_conf(conf: str) -> dict[str, Any]:
    """Return the table of a preset or a settings file, merged over the preset that it extends."""
    if conf in PRESETS:
        return _read_file(PRESET_FOLDER / f"{conf}.toml")
    path = typed_path(conf)
    if not path.is_file():
        raise InputError(
            f"{describe_unknown('preset', conf, PRESETS)} No settings file has that path either."
        )
    table = _read_file(path)
    if not table:
        raise InputError(f"{path} holds no settings. Add some, or name a preset: {', '.join(PRESETS)}.")
    base = table.pop("extends", None)
    if base is None:
        return table
    if base not in PRESETS:
        raise InputError(f"{path}, key 'extends': {describe_unknown('preset', base, PRESETS)}")
    return _merged(_read_conf(base), table)


def _read_file(path: Path) -> dict[str, Any]:
    folder = path.absolute().parent
    return _with_model_path(_with_absolute_paths(read_toml(path), folder), folder)


def read_toml(path: Path) -> dict[str, Any]:
    """Return the content of the TOML file at `path`, or raise an InputError that says what is wrong."""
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
    """Turn "section.key=value" into the nested table {"section": {"key": value}}."""
    key, equals, text = override.partition("=")
    key = key.strip()
    if not key or not equals:
        raise InputError(f"Cannot read the override '{override}'. Write section.key=value, as in seed=1.")
    nested = _parse_value(key, text.strip(), override)
    for name in reversed(key.split(".")):
        nested = {name: nested}
    return _with_absolute_paths(nested, Path.cwd())


def _parse_value(key: str, text: str, override: str) -> Any:
    """Return the value that `text` gives `key`. A bare word stays text, for pydantic to convert."""
    if key.endswith("-map") and not text.startswith(('{"', "{'")):
        # The shell has taken the quotes, and a value such as 1.0 or * would be no key of TOML's.
        pairs = [pair.partition("=") for pair in text.strip("{}").split(",") if pair.strip()]
        if not all(equals for _, equals, _ in pairs):
            raise InputError(f"Cannot read the override '{override}'. Write {key}='{{VALUE=NAME,...}}'.")
        return {value.strip(" \"'"): name.strip(" \"'") for value, _, name in pairs}
    if text.startswith(("[", '"', "'")) or key.endswith("-map"):
        try:
            return tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            if not text.startswith("["):
                raise InputError(f"The override '{override}' has unbalanced quotes.") from None
            # The shell has taken the quotes from ["a","b"].
            return [item.strip() for item in text.strip("[]").split(",")]
    if key.startswith("options."):  # their types are not known here, so whatever looks like a number is one
        with suppress(tomllib.TOMLDecodeError):
            value = tomllib.loads(f"value = {text}")["value"]
            if isinstance(value, int | float):
                return value
    return text


def _with_absolute_paths(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make the paths in `table` absolute, in place, because Flower runs the app in another folder."""
    for name, keys in PATH_KEYS.items():
        section = table.get(name)
        if not isinstance(section, dict):
            continue
        for key in keys:
            text = section.get(key)
            if isinstance(text, str) and text:
                section[key] = _absolute_path(f"{name}.{key}", text, folder)
    for name, key in CLASS_KEYS:
        section = table.get(name)
        if not isinstance(section, dict):
            continue
        value = section.get(key)
        if isinstance(value, str):
            section[key] = locate_class(value, folder)
        elif isinstance(value, list):
            section[key] = [locate_class(str(class_name), folder) for class_name in value]
    return table


def _absolute_path(key: str, text: str, folder: Path) -> str:
    """Return the path that `text` gives the setting `key`. A relative path starts at `folder`."""
    if re.search("[\\0-\\x1f\\ud800-\\udfff]", text):
        raise InputError(
            f"{key} = {text!r} holds a control character. "
            "Write the path with forward slashes, or in single quotes."
        )
    path = folder / typed_path(text.replace("\\", "/"))
    # Only the folder's links are resolved. If a table is a link, its rows are relative to the link's place.
    return os.path.normpath(Path(os.path.realpath(path.parent)) / path.name)


def _with_model_path(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Set model.path to `folder` if `table` names a user's own model and does not say where it is."""
    model = table.get("model")
    if isinstance(model, dict) and ":" in str(model.get("name")) and not model.get("path"):
        model["path"] = os.path.realpath(folder)
    return table


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` applied. Sections are merged key by key, and a map is replaced."""
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables and not key.endswith("-map") else value
    return merged


def _explain(fault: ErrorDetails, root: type[Section] = Settings, prefix: str = "") -> str:
    """Return one of pydantic's faults as a message for the user.

    Args:
        fault: What pydantic found.
        root: The class that was validated.
        prefix: What a user writes before that class's keys, such as "options.puf.".
    """
    path = [step for step in fault["loc"] if isinstance(step, str)]
    is_list_item = len(path) < len(fault["loc"])
    key = (prefix + ".".join(path)).removesuffix(".")
    if root is Settings and path[:1] == ["options"]:
        if path[3:] == ["float"]:
            return f"{'.'.join(path[:3])} = {fault['input']} is not valid: it must be a finite number."
        return f"Cannot read {key}. Write options.METHOD.KEY=VALUE, as in options.puf.rate=2."
    if fault["type"] == "extra_forbidden":
        section = path[:-1]
        valid_keys = [prefix + ".".join([*section, name]) for name in _fields(root, section)]
        if not valid_keys:
            return f"Unknown setting '{key}'. That method has no options. IFF-FCU's are under 'unlearn'."
        return describe_unknown("setting", key, valid_keys)
    if fault["type"] == "model_type":
        return f"'{key}' is a section, not a setting. Its keys are: {', '.join(_fields(root, path))}."
    if fault["type"] == "missing" and not is_list_item:
        return f"{key} has no default. Give it with --set {key}=VALUE."

    reason = fault["msg"].removeprefix("Value error, ")
    if len(path) > 2 and path[1].endswith("-map") and isinstance(fault["input"], dict):
        reason = 'a value with a point needs quotation marks, as in "1.0" = "effusion"'
    elif fault["type"] == "tuple_type":
        reason = "write a list in square brackets, with commas"
    elif fault["type"] == "missing":
        reason = "the list is too short"
    elif fault["type"].startswith(("greater_than", "less_than")) and not is_list_item:
        reason = _valid_range(root, path) or reason
    return f"{key} = {fault['input']!r:.200} is not valid: {reason[0].lower()}{reason[1:]}."


def _fields(root: type[Section], section: list[str]) -> dict[str, Any]:
    """Return the JSON schema of each key in a `section` of `root`, or in `root` itself if none is named."""
    model: Any = root.model_fields[section[0].replace("-", "_")].annotation if section else root
    fields: dict[str, Any] = model.model_json_schema()["properties"]
    return fields


def _valid_range(root: type[Section], path: list[str]) -> str:
    """Return both bounds of the setting at `path` in words, or an empty text if its schema gives none."""
    schema = _fields(root, path[:-1])[path[-1]]
    words = {
        "minimum": "at least",
        "exclusiveMinimum": "above",
        "maximum": "at most",
        "exclusiveMaximum": "below",
    }
    bounds = [f"{word} {schema[name]:,}" for name, word in words.items() if name in schema]
    return f"it must be {' and '.join(bounds)}" if bounds else ""
