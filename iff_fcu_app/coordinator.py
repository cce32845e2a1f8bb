"""Carries out a job at the server: which Strategy runs, from which weights, into which folder."""

from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

from flwr.serverapp import Grid

from iff_fcu_app.config import METHODS, Settings
from iff_fcu_app.core import events
from iff_fcu_app.core.files import file_digest
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.stage import Stage
from iff_fcu_app.core.store import Manifest, RunFolder
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.errors import abridged
from iff_fcu_app.jobs import JobName, changed_sites, plan, with_leaving_site
from strategies.fedavg import FedAvg
from strategies.federation import Federation
from strategies.retrain import Retrain


def carry_out(job: JobName, settings: Settings, run: RunFolder, grid: Grid) -> None:
    plan(job, settings, run)  # before the lock, which would create the folder
    with run.held():
        if not (todo := plan(job, settings, run)):
            return
        events.progress("Starting the sites", 0, 1)
        if todo.train or todo.retrain:
            import_module("iff_fcu_app.core.models")  # takes seconds, which pass anyway while Ray starts
        federation = Federation(grid, settings, todo.roster)
        settings = with_leaving_site(job, settings, federation.names)
        changed = changed_sites(run, settings, federation.sites)
        # Training that has begun resumes from its own checkpoint.
        start = _begin(federation, settings, run) if todo.train and run.origin.progress() is None else {}
        federation.spec = run.spec()
        events.progress("Starting the sites", 1, 1)
        events.note(
            f"{len(federation.sites)} sites compute on {abridged(federation.devices, separator='; ')}."
        )
        if todo.train:
            _make_current(FedAvg(federation, settings), start, run.origin, run)
        if todo.unlearn:
            _serve_request(federation, settings, run, changed)
        if todo.retrain:
            _train_references(federation, settings, run)


def _begin(federation: Federation, settings: Settings, run: RunFolder) -> Weights:
    """Start the run folder, and return the weights that Origin starts from."""
    from iff_fcu_app.core.models import describe_model
    from iff_fcu_app.core.starting_weights import starting_weights

    spec, checkpoint = describe_model(settings, federation.classes), settings.model.checkpoint
    initial, start = starting_weights(spec, settings)
    digest = file_digest(Path(checkpoint)) if checkpoint else None
    manifest = Manifest(
        settings=settings, classes=spec.classes, sites=federation.sites, checkpoint_digest=digest
    )
    run.begin(manifest, spec, initial)
    if checkpoint:
        events.note(
            f"Origin is {checkpoint}, with no further training. Its outputs are read in the order "
            f"{abridged(spec.classes, 30)}; data.classes sets another."
        )
    return start


def _serve_request(
    federation: Federation, settings: Settings, run: RunFolder, changed: tuple[str, ...]
) -> None:
    site, served = settings.unlearn.site, run.served()
    copies = federation.sites[site].copies
    if copies:
        holders = abridged([f"{count:,} at {other}" for other, count in copies.items()])
        events.note(
            f"Warning: copies of {site}'s images remain at other sites ({holders}), where the model can "
            "go on learning from them. `iff-fcu inspect` lists them."
        )
    if changed:
        events.note(f"Warning: going on with changed data at {abridged(changed)}. The request records that.")
    before = (served[-1].stage if served else run.origin).model()
    method = resolve_name(METHODS[settings.unlearn.method])(federation, settings, run.initial_weights())
    _make_current(method, before, run.open_request(settings, copies, changed).stage, run)


def _initial_weights(spec: ModelSpec, settings: Settings) -> Weights:
    # Only new weights need PyTorch at the server, so a request is spared its import.
    from iff_fcu_app.core.models import initial_weights
    from iff_fcu_app.core.own_model import look_in

    look_in(settings.model.path)
    return initial_weights(spec, pretrained=settings.model.pretrained, seed=settings.seed)


def _make_current(strategy: FedAvg, start: Weights, stage: Stage, run: RunFolder) -> None:
    weights, result = strategy.run(start, stage)
    # In this order, a request never counts as served while the old model is still the current one.
    run.publish(weights)
    stage.finish(weights, result)


def _train_references(federation: Federation, settings: Settings, run: RunFolder) -> None:
    request, count = run.served()[-1], settings.audit.retrains
    for number in range(len(request.finished_retrains()) + 1, count + 1):
        reseeded = settings.model_copy(update={"seed": derive_seed(settings.seed, "reference", number)})
        strategy = Retrain(federation, reseeded, _initial_weights(run.spec(), reseeded))
        strategy.title = f"Reference retrain {number} of {count}"
        stage = request.retrain(number)
        stage.finish(*strategy.run(strategy.initial, stage))
