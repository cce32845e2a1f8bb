"""Lists the rows of `compare` and `sweep`: each method, with each choice of the varied settings."""

from collections.abc import Sequence
from itertools import product
from math import prod

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings, short_name
from iff_fcu_app.core.config_io import apply_overrides
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.registry import METHODS
from iff_fcu_app.core.seeds import short_hash
from iff_fcu_app.core.store.trial import Variant
from iff_fcu_app.jobs.planning.requirements import missing_training, suits_backbone, suits_task

MAX_TRIALS = 2000
OWN_FLAGS = {"seed": "--seed", "unlearn.site": "--site", "unlearn.method": "--method"}


def plan_variants(settings: Settings, sweep: bool, repeats: int) -> list[Variant]:
    """Return each distinct combination of a method and varied values. Each will have `repeats` trials."""
    methods = _methods(settings, sweep)
    grid_texts = _grid_texts(settings, methods) if sweep else [()]
    grids = [_parse_grid(texts, settings.training_options) for texts in grid_texts]
    count = repeats * len(methods) * sum(_grid_size(grid) for grid in grids)
    if count > MAX_TRIALS:
        raise InputError(
            f"That makes {count:,} models, over the limit of {MAX_TRIALS:,}. Try fewer at a time."
        )

    variants: dict[str, Variant] = {}
    keys_without_effect = {key for grid in grids for key in grid}
    for method, grid in product(methods, grids):
        code = registry.code_digest("method", method)
        for values in product(*grid.values()):
            variant = _variant(settings, method, code, dict(zip(grid, values, strict=True)))
            keys_without_effect -= variant.varied.keys()
            variants.setdefault(short_hash(method, variant.varied), variant)
    if keys_without_effect:
        # A slip in a method's name is the likelier cause, so it is looked for first.
        registry.check_tables(variant.settings, settings.options)
        names = abridged([short_name(method) for method in methods])
        raise InputError(
            f"{min(keys_without_effect)} changes nothing in {names}. "
            "Name other settings with --vary, or another --method."
        )
    return list(variants.values())


def _variant(settings: Settings, method: str, code: str | None, values: dict[str, str]) -> Variant:
    """Return `method` with these `values` of its settings. Only values that it reads count as varied."""
    overrides = [f"{key}={value}" for key, value in values.items()]
    settings = apply_overrides(settings.changed("unlearn", method=method).table(), overrides)
    settings = registry.with_options(settings, "method", method)
    training = missing_training(settings)
    if training:
        settings = settings.changed("train", strategy=training, history=False)
        settings = settings.changed("model", checkpoint="", downgraded="")
    varied = {}
    for key in values:
        value = registry.deciding_settings(settings).get(key)
        if value is not None:
            varied[key] = value
    return Variant(settings, varied, code, own_training=training is not None)


def _methods(settings: Settings, sweep: bool) -> list[str]:
    """Return the methods to try. By default, a sweep tries the run's method, and `compare` tries all."""
    if settings.compare.methods:
        return list(dict.fromkeys(settings.compare.methods))
    if sweep:
        return [settings.unlearn.method]
    candidates = {name: settings.changed("unlearn", method=name) for name in METHODS}
    suitable = [name for name, each in candidates.items() if suits_task(each) and suits_backbone(each)]
    return [name for name in suitable if not registry.find("method", name).chooses_method]


def _grid_texts(settings: Settings, methods: Sequence[str]) -> list[Sequence[str]]:
    """Return the KEY=A,B,C texts of each grid of a sweep.

    The user's texts make one grid together. A method's ablations vary one setting at a time, so each of them
    is a grid of its own.
    """
    if settings.compare.vary:
        return [settings.compare.vary]
    ablations = [ablation for name in methods for ablation in registry.find("method", name).ablations]
    if not ablations:
        ablated = [name for name in METHODS if registry.find("method", name).ablations]
        raise InputError(
            f"The paper's ablations are of {abridged(ablated)}. "
            "For another method, name a setting with --vary."
        )
    return [(ablation,) for ablation in dict.fromkeys(ablations)]


def _parse_grid(texts: Sequence[str], training_options: tuple[str, ...]) -> dict[str, list[str]]:
    """Return the values of each key in the KEY=A,B,C `texts`, and refuse a key that cannot vary."""
    grid: dict[str, list[str]] = {}
    for text in texts:
        key, _, listed = text.partition("=")
        key = key.strip()
        items = listed.strip().strip("[]").split(",")
        values = [item.strip() for item in items if item.strip()]
        if not values:
            raise InputError(f"Cannot read --vary '{text}'. Write key=a,b,c, as in unlearn.alpha=0.2,0.5.")
        if key in OWN_FLAGS:
            raise InputError(f"To vary {key}, repeat {OWN_FLAGS[key]} instead.")
        of_training = key.startswith(training_options)
        if of_training or not key.startswith(("unlearn.", "recover.", "options.")):
            apply_overrides({}, [f"{key}={values[0]}"])  # raises a better error if the key does not exist
            raise InputError(
                f"{key} cannot vary, since all models start from one training and share one audit. "
                "Vary a key of unlearn or recover, or a method's option."
            )
        grid.setdefault(key, []).extend(values)
    return grid


def _grid_size(grid: dict[str, list[str]]) -> int:
    return prod(len(values) for values in grid.values())
