"""Finds the client mods in `train.mods`. A mod is Flower's word for code that wraps a site's answer."""

from typing import Any

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Section, Settings, options_key, short_name
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.options import arguments_in, options_of


def with_mod_options(settings: Settings) -> Settings:
    """Return `settings` with the options of each mod validated and spelt out.

    Raises:
        InputError: A mod is unknown or cannot work in a run, or its options are not valid.
    """
    if settings.train.mods and settings.model.freeze:
        raise InputError("A frozen backbone's sites return sums, and no model for a mod. Drop train.mods.")
    for name in settings.train.mods:
        mod = _find(name)
        settings = registry.with_table(settings, name, options_of(mod) if isinstance(mod, type) else Section)
    return settings


def build_mods(settings: Settings) -> list[Any]:
    """Return the mods in `settings`, outermost first. One that is a class is built with its options."""
    mods = []
    for name in settings.train.mods:
        mod = _find(name)
        if isinstance(mod, type):
            options = options_of(mod).model_validate(settings.options.get(options_key(name), {}))
            mod = mod(**arguments_in(options, mod))
        mods.append(mod)
    return mods


def _find(name: str) -> Any:
    """Return the function or class of the mod `name`, unless it is one of Flower's that cannot work here."""
    mod = registry.user_object("mod", name, "--set train.mods=")
    module = str(getattr(mod, "__module__", ""))
    if module.startswith("flwr.") and "secure_aggregation" in module:
        raise InputError(
            f"{short_name(name)} cannot be used. Secure aggregation hides each site's update from the "
            "server, which needs those for the history and for most methods. Flower also offers it only for "
            "its legacy interface. Drop it from train.mods."
        )
    if module.startswith(("flwr.client.", "flwr.compat.")):
        raise InputError(
            f"{short_name(name)} belongs to Flower's legacy interface, whose messages the sites do not "
            "answer. Use a mod from flwr.clientapp.mod."
        )
    return mod
