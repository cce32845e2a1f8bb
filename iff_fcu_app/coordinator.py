"""Carries out a job at the server: which Strategy runs, from which weights, into which folder."""

from importlib import import_module
from pkgutil import resolve_name

from flwr.serverapp import Grid

from iff_fcu_app.config import METHODS, Settings
from iff_fcu_app.core import events
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.stage import Stage
from iff_fcu_app.core.store import Manifest, RunFolder
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.errors import abridged
from iff_fcu_app.jobs import JobName, check_same_data, plan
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
        federation = Federation(grid, settings, todo.gone)
        check_same_data(run, federation.sites)
        if todo.train and run.origin.progress() is None:
            _begin(federation, settings, run)
        federation.spec = run.spec()
        events.progress("Starting the sites", 1, 1)
        events.note(
            f"{len(federation.sites)} sites compute on {abridged(federation.devices, separator='; ')}."
        )
        if todo.train:
            _make_current(FedAvg(federation, settings), run.initial_weights(), run.origin, run)
        if todo.unlearn:
            served = run.served()
            before = (served[-1].stage if served else run.origin).model()
            method = resolve_name(METHODS[settings.unlearn.method])(
                federation, settings, run.initial_weights()
            )
            _make_current(method, before, run.open_request(settings).stage, run)
        if todo.retrain:
            _train_references(federation, settings, run)


def _begin(federation: Federation, settings: Settings, run: RunFolder) -> None:
    from iff_fcu_app.core.models import describe_model

    spec = describe_model(settings, federation.classes)
    manifest = Manifest(settings=settings, classes=federation.classes, sites=federation.sites)
    run.begin(manifest, spec, _initial_weights(spec, settings))


def _initial_weights(spec: ModelSpec, settings: Settings) -> Weights:
    # Only new weights need PyTorch at the server, so a request is spared its import.
    from iff_fcu_app.core.models import initial_weights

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
