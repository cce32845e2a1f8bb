"""Lists the trials of `compare` and `sweep`: each method and setting, for each seed and leaving site."""

import hashlib
import json
from collections.abc import Sequence
from itertools import product
from math import prod

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings, options_key, short_name
from iff_fcu_app.core.config_io import apply_overrides
from iff_fcu_app.core.errors import InputError, abridged, describe_unknown
from iff_fcu_app.core.registry import METHODS
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.run_folder import ORIGINS, TRIALS, RunFolder
from iff_fcu_app.core.store.trial import Trial, Variant
from iff_fcu_app.jobs.planning.requirements import missing_training, suits_backbone, unmet_need

MAX_TRIALS = 2000
OWN_FLAGS = {"seed": "--seed", "unlearn.site": "--site", "unlearn.method": "--method"}


def plan_trials(settings: Settings, run: RunFolder, sweep: bool) -> list[Trial]:
    """Return every trial of a comparison, including the finished and the skipped ones.

    Args:
        settings: The job's settings. Their section `compare` names the sites, methods, seeds and values.
        run: The run folder.
        sweep: Whether the job is `sweep`, which varies settings, and not `compare`.

    Raises:
        InputError: A site or a varied setting is not valid, there are too many trials, or a sweep would
            skip all its trials.
    """
    all_sites = list(run.manifest().sites)
    digests = run.timeline().remaining()
    sites = list(dict.fromkeys(settings.compare.sites))
    seeds = list(dict.fromkeys(settings.compare.seeds or [settings.seed]))
    if not sites:
        raise InputError(f"Name the site that leaves with --site. Choose from: {abridged(all_sites, 30)}.")
    variants = _variants(settings, sweep, repeats=len(sites) * len(seeds))

    trials = []
    for site in sites:
        remaining = {name: digest for name, digest in digests.items() if name != site}
        _check_site(run, site, all_sites, len(remaining))
        start = run.timeline([site]).latest_model()
        for variant in variants:
            site_settings = variant.settings.changed("unlearn", site=site)
            skipped = unmet_need(site_settings, run)
            for seed in seeds:
                trial_settings = site_settings.model_copy(update={"seed": seed})
                source, before = _starting_point(run, start, settings, variant, trial_settings)
                checkpoint = _trial_checkpoint(before, variant, trial_settings, remaining)
                trials.append(Trial(variant, trial_settings, remaining, source, before, checkpoint, skipped))
    if sweep and all(trial.skipped for trial in trials):
        raise InputError(str(trials[0].skipped))
    return trials


def _starting_point(
    run: RunFolder, start: CheckpointFolder, settings: Settings, variant: Variant, trial_settings: Settings
) -> tuple[RunFolder, CheckpointFolder]:
    """Return the run folder and the model that a trial starts from.

    These are `run` and `start`, unless the trial needs an Origin with another training or another seed.
    Such an Origin gets a run folder of its own, inside the folder of `start`.
    """
    # No training could stand in for an imported checkpoint, or for a model that has been unlearned.
    # A frozen backbone's head owes nothing to chance.
    trained_here = start is run.origin and not (settings.model.checkpoint or settings.model.freeze)
    if variant.own_training or (trained_here and trial_settings.seed != settings.seed):
        name = f"seed-{trial_settings.seed}-{_short_hash(trial_settings.of_training())}"
        source = RunFolder(start.folder / ORIGINS / name)
        return source, source.origin
    return run, start


def _trial_checkpoint(
    before: CheckpointFolder, variant: Variant, settings: Settings, remaining: dict[str, str]
) -> CheckpointFolder:
    """Return a trial's checkpoint folder, whose name is a hash of all that decides the trial's model."""
    key = _short_hash(
        registry.deciding_settings(settings),
        settings.seed,
        remaining,
        variant.code,
        registry.built_in_digest(),
    )
    return CheckpointFolder(before.folder / TRIALS / f"{options_key(settings.unlearn.method)}-{key}")


def _check_site(run: RunFolder, site: str, names: Sequence[str], remaining_count: int) -> None:
    """Refuse a leaving site that is unknown, that has left for good, or that is the last one."""
    if site not in names:
        raise InputError(describe_unknown("site", site, names))
    if since := _why_removal_is_final(run, site):
        raise InputError(
            f"{site} has already been removed. {since}, so its removal cannot be tried again. "
            "Name another site, or start another run."
        )
    if not remaining_count:
        raise InputError(f"{site} is the last site, so nothing would remain. Start another run.")


def _why_removal_is_final(run: RunFolder, site: str) -> str | None:
    """Return why the removal of `site` cannot be tried again, or None if it can or has not happened."""
    served = next((request for request in run.served() if site in request.leaving), None)
    if not served:
        return None
    if len(served.leaving) > 1:
        return "It left with other sites"
    return run.why_final(served)


def _variants(settings: Settings, sweep: bool, repeats: int) -> list[Variant]:
    """Return each distinct combination of a method and varied values. Each will have `repeats` trials."""
    methods = _methods(settings, sweep)
    grid_texts = _grid_texts(settings, methods) if sweep else [()]
    grids = [_parse_grid(texts, settings.train.strategy) for texts in grid_texts]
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
            variants.setdefault(_short_hash(method, variant.varied), variant)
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
    suitable = [name for name in METHODS if suits_backbone(settings.changed("unlearn", method=name))]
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


def _parse_grid(texts: Sequence[str], training: str) -> dict[str, list[str]]:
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
        of_training = key.startswith(f"options.{options_key(training)}.")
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


def _short_hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
