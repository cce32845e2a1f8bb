"""What `compare` and `sweep` have to try: each method and setting, for each seed and leaving site."""

import hashlib
import json
from collections.abc import Iterator, Sequence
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
from iff_fcu_app.jobs.planning.requirements import missing_training, unmet_need

MAX_TRIALS = 2000
OWN_FLAGS = {"seed": "--seed", "unlearn.site": "--site", "unlearn.method": "--method"}


def plan_trials(settings: Settings, run: RunFolder, sweep: bool) -> list[Trial]:
    chosen, manifest, digests = settings.compare, run.manifest(), run.timeline().remaining()
    sites, seeds = list(dict.fromkeys(chosen.sites)), list(dict.fromkeys(chosen.seeds or [settings.seed]))
    if not sites:
        raise InputError(
            f"Name the site that leaves with --site. Choose from: {abridged(list(manifest.sites), 30)}."
        )
    variants = list(_variants(settings, sweep, len(sites) * len(seeds)))

    trials = []
    for site in sites:
        _check_site(run, site, list(manifest.sites), len(digests.keys() - {site}))
        start, remaining = (
            run.timeline([site]).latest_model(),
            {s: digest for s, digest in digests.items() if s != site},
        )
        for variant in variants:
            own = variant.settings.changed("unlearn", site=site)
            skipped = unmet_need(own, run)
            for seed in seeds:
                each, source, before = own.model_copy(update={"seed": seed}), run, start
                # No training could stand in for a checkpoint, or for a model that has been unlearned.
                trained_here = start is run.origin and not settings.model.checkpoint
                if variant.own_training or (trained_here and seed != settings.seed):
                    source = RunFolder(start.folder / ORIGINS / f"seed-{seed}-{_key(each.of_training())}")
                    before = source.origin
                key = _key(
                    registry.deciding_settings(each),
                    seed,
                    remaining,
                    variant.code,
                    registry.built_in_digest(),
                )
                checkpoint = CheckpointFolder(
                    before.folder / TRIALS / f"{options_key(each.unlearn.method)}-{key}"
                )
                trials.append(Trial(variant, each, remaining, source, before, checkpoint, skipped))
    if sweep and all(trial.skipped for trial in trials):
        raise InputError(str(trials[0].skipped))
    return trials


def _check_site(run: RunFolder, site: str, names: Sequence[str], others: int) -> None:
    if site not in names:
        raise InputError(describe_unknown("site", site, names))
    done = next((request for request in run.served() if site in request.leaving), None)
    if done and (since := run.why_final(done) if len(done.leaving) == 1 else "It left with other sites"):
        raise InputError(
            f"{site} has already been removed. {since}, so its removal cannot be tried again. "
            "Name another site, or start another run."
        )
    if not others:
        raise InputError(f"{site} is the last site, so nothing would remain. Start another run.")


def _variants(settings: Settings, sweep: bool, repeats: int) -> Iterator[Variant]:
    methods = _methods(settings, sweep)
    grids = _grids(settings, methods) if sweep else [()]
    axes = [_axes(grid, settings.train.strategy) for grid in grids]
    if (count := repeats * len(methods) * sum(prod(map(len, each.values())) for each in axes)) > MAX_TRIALS:
        raise InputError(
            f"That makes {count:,} models, over the limit of {MAX_TRIALS:,}. Try fewer at a time."
        )

    seen, idle = set(), {key for each in axes for key in each}
    for method, grid in product(methods, axes):
        code = registry.code_digest("method", method)
        for values in product(*grid.values()):
            changes = [f"{key}={value}" for key, value in zip(grid, values, strict=True)]
            own = apply_overrides(settings.changed("unlearn", method=method).table(), changes)
            own = registry.with_options(own, "method", method)
            if training := missing_training(own):
                own = own.changed("train", strategy=training, history=False)
                own = own.changed("model", checkpoint="", downgraded="")
            varied = {
                key: value for key in grid if (value := registry.deciding_settings(own).get(key)) is not None
            }
            idle -= varied.keys()
            if (identity := _key(method, varied)) not in seen:
                seen.add(identity)
                yield Variant(own, varied, code, own_training=training is not None)
    if idle:
        registry.check_tables(own, settings.options)  # a slip in a method's name is the likelier cause
        names = abridged([short_name(method) for method in methods])
        raise InputError(
            f"{min(idle)} changes nothing in {names}. Name other settings with --vary, or another --method."
        )


def _methods(settings: Settings, sweep: bool) -> list[str]:
    if settings.compare.methods:
        return list(dict.fromkeys(settings.compare.methods))
    if sweep:
        return [settings.unlearn.method]
    return [name for name in METHODS if not registry.find("method", name).chooses_method]


def _grids(settings: Settings, methods: Sequence[str]) -> list[Sequence[str]]:
    """The user's own lists make one grid. A method's ablations vary one setting at a time."""
    if settings.compare.vary:
        return [settings.compare.vary]
    ablations = [each for name in methods for each in registry.find("method", name).ablations]
    if not ablations:
        ablated = [name for name in METHODS if registry.find("method", name).ablations]
        raise InputError(
            f"The paper's ablations are of {abridged(ablated)}. "
            "For another method, name a setting with --vary."
        )
    return [(each,) for each in dict.fromkeys(ablations)]


def _axes(lists: Sequence[str], training: str) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for text in lists:
        key, _, listed = (part.strip() for part in text.partition("="))
        if not (values := [value for each in listed.strip("[]").split(",") if (value := each.strip())]):
            raise InputError(f"Cannot read --vary '{text}'. Write key=a,b,c, as in unlearn.alpha=0.2,0.5.")
        if key in OWN_FLAGS:
            raise InputError(f"To vary {key}, repeat {OWN_FLAGS[key]} instead.")
        of_training = key.startswith(f"options.{options_key(training)}.")
        if of_training or not key.startswith(("unlearn.", "recover.", "options.")):
            apply_overrides({}, [f"{key}={values[0]}"])  # names a key that does not exist
            raise InputError(
                f"{key} cannot vary, since all models start from one training and share one audit. "
                "Vary a key of unlearn or recover, or a method's option."
            )
        axes.setdefault(key, []).extend(values)
    return axes


def _key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
