"""Builds a run's Strategy for a ServerApp of the user's own, which then calls `start` itself."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flwr.serverapp import Grid

from iff_fcu_app.core import registry
from iff_fcu_app.core.config_io import locate_class
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.jobs.apply_method import method_context
from iff_fcu_app.jobs.planning.auto_method import choose_method
from iff_fcu_app.jobs.planning.data_changes import changed_sites
from iff_fcu_app.jobs.planning.folders import run_folder
from iff_fcu_app.jobs.planning.forget_set import in_run_order
from iff_fcu_app.jobs.planning.plan import Plan, resolve_settings
from iff_fcu_app.jobs.planning.requirements import unmet_need
from iff_fcu_app.jobs.planning.run_settings import stored_settings
from strategies.fedavg import FedAvg
from strategies.training_plan import Phase, TrainingPlan
from strategies.transport.federation import Federation


def load_strategy(
    grid: Grid,
    run: str | Path,
    *,
    method: str | None = None,
    site: str | None = None,
    overrides: Sequence[str] = (),
) -> FedAvg:
    """Return a method, or the run's training Strategy, ready for its `start`.

    Nothing is written, so a model that is made in this way is neither recorded nor audited.

    Args:
        grid: The grid of your ServerApp, whose nodes run `iff_fcu_app.client_app:app`.
        run: The folder of a trained run, which gives the settings, the sites and the history.
        method: A method's name, or your own as "FILE.py:CLASS". By default it is the run's.
        site: The site that the method is to remove. Without one, the result is the training Strategy.
        overrides: Changes to the run's settings, each as for `--set`.

    Raises:
        InputError: An argument is not valid, the data has changed, or the method cannot work on this run.

    Example:
        strategy = load_strategy(grid, "/runs/demo", method="fcu", site="site-2")
        result = strategy.start(grid, ArrayRecord(load_file("/runs/demo/model.safetensors")))
    """
    folder = run_folder(run)
    settings = stored_settings(folder, overrides)
    folder.check_has_model()
    folder.check_record()
    timeline = folder.timeline()
    if method and not site:
        raise InputError("A method removes a site. Name that as `site`.")
    settings = settings.with_leaving(in_run_order([site], list(timeline.remaining())) if site else ())
    if method:
        settings = settings.changed("unlearn", method=locate_class(method, Path.cwd()))
    settings = resolve_settings("unlearn" if site else "train", settings, folder)
    if site and (reason := unmet_need(settings, folder)):
        raise InputError(reason)

    federation = Federation(grid, settings, timeline.site_registry())
    changed_sites(
        folder, Plan(settings), federation.sites, federation.changes
    )  # which raises if there are any
    federation = federation.for_model(folder.spec(), timeline.manifest.markers)
    if site:
        settings, _ = choose_method(settings, folder, federation.sites)
        context = method_context(federation, settings, folder, timeline.latest_model(), None)
        context = replace(context, ridge_sums=None)  # so that nothing is written
        strategy: FedAvg = registry.find("method", settings.unlearn.method)(federation, settings, context)
    else:
        plan = TrainingPlan(
            federation, list(federation.sites), [Phase.of_training(settings, settings.train.rounds)]
        )
        strategy = registry.find("strategy", settings.train.strategy)(plan, settings)
    return strategy
