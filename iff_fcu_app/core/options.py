"""Turns the arguments of a class of Flower's, such as a Strategy or a mod, into options of the settings."""

import inspect
from collections.abc import Collection
from functools import cache
from typing import Any

from pydantic import create_model, model_validator

from iff_fcu_app.core.config import Section
from iff_fcu_app.core.errors import InputError

TYPES = {kind.__name__: kind for kind in (bool, float, int, str)}


@cache
def options_of(kind: type, left_out: Collection[str] = ()) -> type[Section]:
    """Return the options that the class `kind` takes, except those in `left_out`.

    They are its arguments that are numbers, texts or switches. To validate them builds the class once.

    Raises:
        InputError: The class needs an argument of another type.
    """
    fields: dict[str, Any] = {}
    for name, parameter in _parameters(kind).items():
        is_needed = parameter.default is parameter.empty
        field_type = _type_of(parameter)
        if field_type and (is_needed or name not in left_out):
            fields[name] = (field_type, ... if is_needed else parameter.default)
        elif is_needed:
            raise InputError(
                f"{kind.__name__} needs the argument '{name}', which no setting can give. Name a subclass "
                "of your own, whose __init__ passes it on."
            )

    def builds(options: Section) -> Section:
        kind(**arguments_in(options, kind))  # pydantic reports its ValueError
        return options

    validators: Any = {"builds": model_validator(mode="after")(builds)}
    return create_model("Options", __base__=Section, __validators__=validators, **fields)


def arguments_in(options: Section, kind: type) -> dict[str, Any]:
    """Return those of the `options` that are arguments of the class `kind`, by name."""
    return options.model_dump(include=set(_parameters(kind)))


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    """Return the named arguments of `kind`, with those of its bases for as long as it passes keywords on."""
    found: dict[str, inspect.Parameter] = {}
    for base in kind.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                found.setdefault(parameter.name, parameter)
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            break
    return found


def _type_of(parameter: inspect.Parameter) -> Any:
    """Return the type of the option for `parameter`, or None if no setting could hold its value."""
    if parameter.annotation is not parameter.empty:
        name = getattr(parameter.annotation, "__name__", str(parameter.annotation))
        kind = TYPES.get(name.removesuffix(" | None"))
        return kind | None if kind and parameter.default is None else kind
    if parameter.default is parameter.empty:
        return int | float | str
    # Without a type, a default of 1 may stand for any number.
    return int | float if type(parameter.default) is int else TYPES.get(type(parameter.default).__name__)
