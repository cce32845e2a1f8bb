"""Lists the trials of `compare` and `sweep`: each variant, for each seed and each removal."""

from collections.abc import Sequence

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings, options_key
from iff_fcu_app.core.errors import InputError, abridged, describe_unknown
from iff_fcu_app.core.score_names import SCORE_NAMES, metric_name
from iff_fcu_app.core.seeds import short_hash
from iff_fcu_app.core.store.chain import ORIGINS, TRIALS
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.trial import Removal, Trial, Variant
from iff_fcu_app.jobs.planning.forget_set import name_of_classes, names_a_part
from iff_fcu_app.jobs.planning.queries import build_query, describe, fingerprint
from iff_fcu_app.jobs.planning.requirements import unmet_need
from iff_fcu_app.jobs.planning.variants import plan_variants

OTHER_COLUMNS = ("model", "role", "status", "runs", "verdict", "note", "basis")


def plan_trials(settings: Settings, run: RunFolder, sweep: bool) -> list[Trial]:
    """Return every trial of a comparison, including the finished and the skipped ones.

    Args:
        settings: The job's settings. Their section `compare` names the sites, methods, seeds and values.
        run: The run folder.
        sweep: Whether the job is `sweep`, which varies settings, and not `compare`.

    Raises:
        InputError: A removal, a metric or a varied setting is not valid, there are too many trials, or a
            sweep would skip all its trials.
    """
    removals = _removals(settings, run)
    seeds = list(dict.fromkeys(settings.compare.seeds or [settings.seed]))
    if settings.compare.vary_partition:
        _check_partition_can_vary(settings, run)
    metric_code = _metric_code(settings.compare.metrics)
    settings = settings.with_leaving(())
    variants = plan_variants(settings, sweep, repeats=len(removals) * len(seeds))
    trials = []
    for removal in removals:
        planner = _Planner(settings, run, removal, metric_code)
        for variant in variants:
            skipped = unmet_need(variant.settings.with_leaving([removal.name]), run, bool(removal.query))
            trials += [planner.trial(variant, seed, skipped) for seed in seeds]
    if sweep and all(trial.skipped for trial in trials):
        raise InputError(str(trials[0].skipped))
    return trials


class _Planner:
    """Finds the folders of one removal's trials.

    Args:
        settings: The job's settings.
        run: The run folder.
        removal: What the trials remove.
        metric_code: The digest of each metric's file.
    """

    def __init__(
        self, settings: Settings, run: RunFolder, removal: Removal, metric_code: dict[str, str | None]
    ) -> None:
        self._settings, self._run, self._removal, self._metric_code = settings, run, removal, metric_code
        leaving = [] if removal.query else [removal.site]
        self._start = run.timeline(leaving).latest_model()
        self._remaining = {
            name: digest for name, digest in run.timeline().remaining().items() if name not in leaving
        }

    def trial(self, variant: Variant, seed: int, skipped: str | None) -> Trial:
        """Return the trial of `variant` with `seed`, which has a reason if it is `skipped`."""
        settings = self._seeded(variant.settings, seed).with_leaving([self._removal.name])
        reference, source, before = self._run, self._run, self._start
        if settings.sites.seed != self._settings.sites.seed:
            reference = self._inner_run(self._seeded(self._settings, seed))
        # No training could stand in for an imported checkpoint, or for a model that has been unlearned.
        # A frozen backbone's head owes nothing to chance.
        trained_here = self._start is self._run.origin and not (
            settings.model.checkpoint or settings.model.freeze
        )
        if (
            variant.own_training
            or reference is not self._run
            or (trained_here and seed != self._settings.seed)
        ):
            source = self._inner_run(settings)
            before = source.origin

        rescored, retrains_folder = before, reference.retrains_folder
        query = self._removal.query
        selection = fingerprint(query) if query else None
        if selection:
            rescored = CheckpointFolder(before.folder / TRIALS / f"before-{selection[:12]}")
            # No record knows these sites without their parts, so only their place lets a purge find them.
            holder = self._start if reference is self._run else reference.origin
            retrains_folder = holder.folder / TRIALS / "retrains"
        deciding = (registry.deciding_settings(settings), seed, selection, self._remaining)
        key = short_hash(*deciding, variant.code, registry.built_in_digest())
        return Trial(
            variant=variant,
            removal=self._removal,
            settings=settings,
            remaining=self._remaining,
            reference=reference,
            source=source,
            before=before,
            rescored=rescored,
            checkpoint=CheckpointFolder(
                before.folder / TRIALS / f"{options_key(settings.unlearn.method)}-{key}"
            ),
            retrains_folder=retrains_folder,
            metric_code=self._metric_code,
            skipped=skipped,
        )

    def _seeded(self, settings: Settings, seed: int) -> Settings:
        """Return `settings` with `seed`, and with that seed's partition. The run's own seed keeps its own."""
        if settings.compare.vary_partition:
            settings = settings.changed("sites", seed=(settings.sites.seed + seed - settings.seed) % 2**32)
        return settings.model_copy(update={"seed": seed})

    def _inner_run(self, settings: Settings) -> RunFolder:
        """Return the run folder for an Origin with other `settings`, inside the starting model's folder."""
        return RunFolder(
            self._start.folder / ORIGINS / f"seed-{settings.seed}-{short_hash(settings.of_training())}"
        )


def _removals(settings: Settings, run: RunFolder) -> list[Removal]:
    """Return what the comparison removes: each of its sites or a part of each, or else parts of all."""
    all_sites = list(run.timeline().site_names())
    sites = list(dict.fromkeys(settings.compare.sites))
    share = settings.compare.share
    if share and names_a_part(settings):
        raise InputError("--share draws the images itself. Drop it, or drop --patient, --images and --class.")
    for site in sites:
        if site not in all_sites:
            raise InputError(describe_unknown("site", site, all_sites))
    if not (share or names_a_part(settings)):
        if not sites:
            raise InputError(
                f"Name the site that leaves with --site. Choose from: {abridged(all_sites, 30)}."
            )
        for site in sites:
            _check_site(run, site)
        return [Removal(site, site) for site in sites]

    removals = []
    for site in sites or [""]:
        if site in run.timeline().removed():
            raise InputError(f"{site} has already been removed, with all its images. Name another site.")
        query = build_query(settings, run, site).model_copy(update={"share": share})
        name = f"{describe(query)} at {site or 'every site'}"
        removals.append(
            Removal(name_of_classes(query.classes) if query.classes and not site else name, site, query)
        )
    return removals


def _check_site(run: RunFolder, site: str) -> None:
    """Refuse a leaving site that has left for good, or that is the last one."""
    if since := _why_removal_is_final(run, site):
        raise InputError(
            f"{site} has already been removed. {since}, so its removal cannot be tried again. "
            "Name another site, or start another run."
        )
    if not run.timeline().remaining().keys() - {site}:
        raise InputError(f"{site} is the last site, so nothing would remain. Start another run.")


def _why_removal_is_final(run: RunFolder, site: str) -> str | None:
    """Return why the removal of `site` cannot be tried again, or None if it can or has not happened."""
    served = next((request for request in run.served() if site in request.leaving), None)
    if not served:
        return None
    if len(served.leaving) > 1:
        return "It left with other sites"
    return run.why_final(served)


def _check_partition_can_vary(settings: Settings, run: RunFolder) -> None:
    """Refuse to draw other partitions unless new Origins on them can stand in for the run's model."""
    fault = None
    if settings.deployed:
        fault = "real sites have their own images"
    elif settings.model.checkpoint or run.timeline().latest_model() is not run.origin:
        fault = "the run's model was imported, or has changed since its first training"
    elif (settings.unlearn.patients or settings.unlearn.images) and settings.sites.split != "column":
        fault = "the named patients and images would move to other sites"
    if fault:
        raise InputError(f"The partition cannot vary, because {fault}. Drop --vary-partition.")


def _metric_code(names: Sequence[str]) -> dict[str, str | None]:
    """Check the user's metrics with these `names`, and return the digest of each one's file."""
    code: dict[str, str | None] = {}
    for name in dict.fromkeys(names):
        registry.user_object("metric", name, "--metric ")
        column = metric_name(name)
        if column in (*SCORE_NAMES, *OTHER_COLUMNS, *code):
            raise InputError(f"The table has a column '{column}' already. Give the metric another name.")
        code[column] = registry.digest_of(name)
    return code
