"""Runs ordinary training: a run's Origin, which all sites train together, and further rounds later on."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from rich.filesize import decimal

from iff_fcu_app.audit.marker import marker_labels
from iff_fcu_app.core import events, registry
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.frozen import WEIGHT, frozen_digest
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.store.files import file_digest
from iff_fcu_app.core.store.history import COPIES
from iff_fcu_app.core.store.manifest import Manifest
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.weights import Weights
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
) -> None:
    """Train the run's first model on all sites, or resume that, and make it the current model.

    Args:
        federation: The sites.
        settings: The run's settings.
        run: The run folder, which may be empty.
        title: What the progress display calls the training.
        quorum: The fewest sites that a round can go on with, or 0 if it needs them all.
        markers: The label of each site's marker. By default, they are chosen from the settings.
    """
    if run.origin.progress() is None:
        start = _begin_run(federation, settings, run, markers)
    else:
        start = run.initial_weights()  # the training goes on from its checkpoint
    plan = TrainingPlan(
        federation.for_model(run.spec(), run.manifest().markers),
        sites=list(federation.sites),
        phases=[Phase.of_training(settings, settings.origin_rounds)],
        title=title,
        quorum=quorum,
        ridge_sums=run.ridge_sums,
    )
    strategy = registry.find("strategy", settings.train.strategy)(plan, settings)
    weights, result = make_model(strategy, start, run.origin, run.history if settings.train.history else None)
    run.promote_model(weights)
    run.origin.finish(weights, result)


def train_more(federation: Federation, settings: Settings, run: RunFolder) -> None:
    """Train the latest model up to round `train-more.to-round`, or resume that, and promote the result.

    Any unfinished further training towards another round is deleted.

    Args:
        federation: The remaining sites.
        settings: The job's settings.
        run: The run folder.
    """
    requests = run.requests()
    if requests and requests[-1].open:  # a redo that was given up
        run.discard(requests[-1])
    timeline = run.timeline()
    last = timeline.checkpoints()[-1]
    checkpoint = last.further_training(settings.train_more.to_round)
    for other in last.further():
        if not other.finished and other.folder != checkpoint.folder:
            shutil.rmtree(other.folder)
    plan = TrainingPlan(
        federation,
        sites=list(federation.sites),
        phases=[Phase.of_training(settings, settings.train_more.to_round - timeline.rounds())],
        title="Training further",
        earlier_rounds=timeline.rounds(),
        quorum=settings.compute.quorum,
    )
    strategy = registry.find("strategy", settings.train.strategy)(plan, settings)
    start = timeline.latest_model()
    if checkpoint.progress() is None:
        checkpoint.sums.go_on_from(start.sums, plan.sites)
    weights, result = make_model(strategy, start.model(), checkpoint, checkpoint.sums)
    run.promote_model(weights)
    checkpoint.finish(weights, result)
    run.drop_old_sums()


def _begin_run(
    federation: Federation, settings: Settings, run: RunFolder, markers: Mapping[str, int] | None
) -> Weights:
    """Start the run folder, and return the weights that Origin starts from."""
    from iff_fcu_app.ml.models import describe_model
    from iff_fcu_app.ml.starting_weights import starting_weights

    spec = describe_model(settings, federation.classes)
    checkpoint = settings.model.checkpoint
    initial, start = starting_weights(spec, settings)
    _warn_of_cropping(spec)
    if spec.frozen:
        spec = spec.model_copy(update={"frozen_digest": frozen_digest(initial)})
        _announce_sums(run, len(federation.sites), initial)
        if not (settings.model.pretrained or spec.is_own):
            events.note("Warning: the frozen backbone has random weights. A pretrained one does far better.")
    elif settings.train.history and not checkpoint:
        _announce_history(run, len(federation.sites), initial)
    if markers is None:
        markers = marker_labels(settings.marker_sites(federation.names), federation.sites)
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
    return start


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
