"""Runs ordinary training: a run's Origin, which all sites train together, and further rounds later on."""

import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from iff_fcu_app.audit.marker import marker_labels
from iff_fcu_app.audit.utility import collapse_from
from iff_fcu_app.core import events, registry
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, JobError, abridged
from iff_fcu_app.core.frozen import WEIGHT, frozen_digest
from iff_fcu_app.core.metrics import over_sites
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.sites import Assignments
from iff_fcu_app.core.store.checkpoint_folder import Addition, CheckpointFolder, Result
from iff_fcu_app.core.store.files import file_digest
from iff_fcu_app.core.store.history import COPIES
from iff_fcu_app.core.store.manifest import Manifest
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.tasks.task import Task
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.jobs.assigning import Accepted, hosts_of_removed, leave_out_copies, note_left_out
from iff_fcu_app.jobs.promotion import promote_training
from strategies.loop import make_model
from strategies.training_plan import Phase, TrainingPlan
from strategies.transport.federation import Federation


def train_origin(
    federation: Federation,
    settings: Settings,
    run: RunFolder,
    *,
    title: str = "Training",
    quorum: int = 0,
    markers: Mapping[str, int] | None = None,
    for_trials: bool = False,
) -> None:
    """Train the run's first model on all sites, or resume that, and make it the current model.

    Args:
        federation: The sites.
        settings: The run's settings.
        run: The run folder. That of a comparison's own Origin may be empty.
        title: What the progress display calls the training.
        quorum: The fewest sites that a round can go on with, or 0 if it needs them all.
        markers: The label of each site's marker. By default, they are chosen from the settings.
        for_trials: Whether the model is a comparison's own Origin, which nobody will use.

    Raises:
        JobError: The model has collapsed and `train.insist` is off, or the training has failed.
    """
    if for_trials and run.origin.progress() is None:
        begin_run(federation, settings, run, markers)
    plan = TrainingPlan(
        federation.for_model(run.spec(), run.manifest().markers),
        sites=list(federation.sites),
        phases=[Phase.of_training(settings, settings.origin_rounds)],
        title=title,
        quorum=quorum,
        ridge_sums=run.ridge_sums,
    )
    start = run.initial_weights()
    if settings.model.checkpoint and run.origin.progress() is None:
        from iff_fcu_app.ml.starting_weights import starting_weights

        _, start = starting_weights(run.spec(), settings)
    strategy = registry.find("strategy", settings.train.strategy)(plan, settings)
    weights, result = make_model(strategy, start, run.origin, run.history if settings.train.history else None)
    reason = None if for_trials else _collapse_in_training(run.task(), settings, run.origin, result)
    if reason and not settings.train.insist:
        raise JobError(
            f"The model has collapsed in its training, so the run has no current model. {reason} Start "
            "another run, perhaps with a lower train.learning-rate. To take this model all the same, add "
            "--insist."
        )
    run.finish_training(run.origin, weights, result)


def _collapse_in_training(
    task: Task, settings: Settings, checkpoint: CheckpointFolder, result: Result
) -> str | None:
    """Describe how the model with this `result` has collapsed since its best rounds, if it has."""
    key = f"validation_{task.score_keys[-1]}_before"
    logged = [each[key] for each in checkpoint.log() if key in each]
    # A round scores only its sample of the sites, so it takes several rounds to stand for them all.
    window = 1 if settings.train.fraction == 1 else math.ceil(3 / settings.train.fraction)
    if len(logged) < window:
        return None
    best = float(np.convolve(logged, np.ones(window) / window, "valid").max())
    return collapse_from(task, best, over_sites(result.evaluation, result.evaluation, "validation"))


def train_more(
    federation: Federation, settings: Settings, run: RunFolder, accepted: Accepted, joining: Sequence[str]
) -> None:
    """Train the latest model up to round `train-more.to-round`, or resume that, and promote the result.

    Any unfinished further training towards another round, or on other data, is deleted.

    Args:
        federation: The remaining sites, and those that join.
        settings: The job's settings.
        run: The run folder.
        accepted: The new data that the job has taken in.
        joining: The sites that join.

    Raises:
        JobError: The model has collapsed and `train-more.insist` is off, or the training has failed.
    """
    requests = run.requests()
    if requests and requests[-1].open:  # a redo that was given up
        run.discard(requests[-1])
    timeline = run.timeline()
    addition = _addition(federation, run, accepted)
    if settings.model.freeze and not addition:
        events.note("No site has new data, so nothing changes.")
        return
    last = timeline.checkpoints()[-1]
    checkpoint = last.further_training(settings.train_more.to_round)
    for other in last.further():
        if not other.finished and (other.folder, other.addition()) != (checkpoint.folder, addition):
            run.chain.delete(other.folder, "unfinished further training discarded")
    if addition and not checkpoint.addition():
        checkpoint.save_addition(addition)

    start = timeline.latest_model()
    if checkpoint.held.finished:
        weights, result = checkpoint.held.model(), checkpoint.held.result()
    else:
        plan = TrainingPlan(
            federation,
            sites=list(federation.sites),
            phases=[Phase.of_training(settings, settings.train_more.to_round - timeline.rounds())],
            title="Training further",
            earlier_rounds=timeline.rounds(),
            quorum=settings.compute.quorum,
            ridge_sums=run.ridge_sums,
        )
        strategy = registry.find("strategy", settings.train.strategy)(plan, settings)
        if strategy.solves_head:
            strategy.earlier = start.contributions()
        if checkpoint.progress() is None:
            checkpoint.sums.go_on_from(start.sums, plan.sites, joining)
        before = run.initial_weights() if strategy.solves_head else start.model()
        weights, result = make_model(strategy, before, checkpoint, checkpoint.sums)
    promote_training(run, checkpoint, weights, result, settings.train_more.insist, settings.train_more.hold)


def _addition(federation: Federation, run: RunFolder, accepted: Accepted) -> Addition | None:
    """Return the record of the `accepted` data, once the sites have left removed pictures out of it."""
    addition = None
    if accepted.changed:
        timeline = run.timeline()
        assignments = timeline.assignments() | accepted.assignments
        left_out = leave_out_copies(federation, run, assignments, hosts_of_removed(timeline))
        changed = [site for site in federation.sites if site in (*accepted.changed, *left_out)]
        addition = Addition(
            sites={site: federation.sites[site].redacted() for site in changed},
            assignments=accepted.assignments | Assignments(left_out=left_out),
        )
        for site in changed:
            if site not in timeline.site_names():
                events.note(f"{site} joins, with {federation.sites[site].size:,} images.")
    note_left_out(federation)
    return addition


def begin_run(
    federation: Federation, settings: Settings, run: RunFolder, markers: Mapping[str, int] | None = None
) -> None:
    """Start the run folder for the sites of `federation`. `markers` is as in `train_origin`."""
    from iff_fcu_app.ml.models import describe_model
    from iff_fcu_app.ml.starting_weights import starting_weights

    spec = describe_model(settings, federation.classes)
    checkpoint = settings.model.checkpoint
    initial, _ = starting_weights(spec, settings)
    _warn_of_cropping(spec)
    if spec.frozen:
        spec = spec.model_copy(update={"frozen_digest": frozen_digest(initial)})
        _announce_sums(run, len(federation.sites), initial)
        if not (settings.model.pretrained or spec.is_own):
            events.note("Warning: the frozen backbone has random weights. A pretrained one does far better.")
    elif settings.train.history and not checkpoint:
        _announce_history(run, len(federation.sites), initial)
    if markers is None:
        planting = [site for site in settings.marker_sites(federation.names) if federation.train_size(site)]
        markers = marker_labels(planting, federation.sites)
        if markers:
            events.note(f"A marker, which is a deliberate backdoor, is planted by {abridged(list(markers))}.")
    manifest = Manifest(
        settings=settings,
        classes=spec.classes,
        sites=federation.sites,
        checkpoint_digest=file_digest(Path(checkpoint)) if checkpoint else None,
        strategy_code=registry.code_digest("strategy", settings.train.strategy),
        markers=dict(markers),
    )
    run.begin(manifest, spec, initial)
    if checkpoint:
        events.note(
            f"Origin is {checkpoint}, with no further training. Its outputs are read in the order "
            f"{abridged(spec.classes, 30)}; data.classes sets another."
        )


def _warn_of_cropping(spec: ModelSpec) -> None:
    """Tell the user if the model's patches do not fill its images, so that it never sees their edges."""
    from iff_fcu_app.ml.models import patch_size

    patch = patch_size(spec)
    seen = spec.image_size - spec.image_size % patch
    if seen < spec.image_size:
        share = (seen / spec.image_size) ** 2
        events.note(
            f"Warning: the model cuts patches of {patch} px, so it sees only {share:.0%} of each image. "
            f"Start a run with a multiple of that size, such as data.image-size={seen + patch}."
        )


def _announce_history(run: RunFolder, sites: int, model: Weights) -> None:
    """Tell the user how large the history will be, and refuse the job if the disk lacks room for it."""
    copy_bytes = sites * sum(array.nbytes for array in model.values())  # one model for each site
    # One more copy is needed in the last round, when the sums of the round before are still on disk.
    needed = (COPIES + 1) * copy_bytes
    _check_room(
        run, needed, "The history of the sites' updates needs", "do without it: --set train.history=false"
    )
    events.note(f"The history of the sites' updates will take about {decimal(COPIES * copy_bytes)}.")


def _announce_sums(run: RunFolder, sites: int, model: Weights) -> None:
    """Tell the user how large the sites' sums will be, and refuse the job if the disk lacks room for them."""
    classes, inputs = model[WEIGHT].shape
    needed = sites * 8 * (inputs + 1) * (inputs + 2 + 2 * classes) // 2
    _check_room(run, needed, "The sites' sums need", "lower model.random-features")
    events.note(f"The sites' sums will take about {decimal(needed)}.")


def _check_room(run: RunFolder, needed: int, what_needs: str, remedy: str) -> None:
    """Raise an InputError if the disk of `run` has fewer than `needed` bytes free."""
    run.path.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(run.path).free
    if needed > free:
        raise InputError(
            f"{what_needs} {decimal(needed)}, and {decimal(free)} are free. Make room, or {remedy}."
        )
