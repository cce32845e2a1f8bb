"""The commands as Python functions. With the commands and settings, this is the public interface.

`conf` is a preset's name or a TOML file. `overrides` is a list such as ["train.rounds=3"]. Bad input raises
InputError, and a job that fails raises JobError. Progress goes to stderr. `connection` names the
Flower connection of a deployment, which its run then remembers.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import starmap
from pathlib import Path
from typing import NoReturn

import tomli_w

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import load_settings, locate_class, typed_path
from iff_fcu_app.core.errors import IffFcuError, InputError, JobError, printable
from iff_fcu_app.core.store.audit_record import Audit, Check
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs import prediction, purging
from iff_fcu_app.jobs.comparison_files import write_comparison_files
from iff_fcu_app.jobs.inspection import inspect_data
from iff_fcu_app.jobs.planning import run_settings
from iff_fcu_app.jobs.planning.forget_set import covering_request
from iff_fcu_app.jobs.planning.plan import DEFAULT_PRESET, JobName, resolve_settings, run_folder
from iff_fcu_app.jobs.prediction import Prediction
from iff_fcu_app.report.comparison import Comparison
from iff_fcu_app.report.inspection import Inspection
from iff_fcu_app.report.page import write_report
from iff_fcu_app.report.progress import display
from iff_fcu_app.report.summary import Row, Summary, summarise
from iff_fcu_app.runtime.launcher import launch

__all__ = [
    "Audit",
    "Check",
    "Comparison",
    "IffFcuError",
    "InputError",
    "Inspection",
    "JobError",
    "Prediction",
    "Row",
    "Summary",
    "audit",
    "compare",
    "inspect",
    "kit",
    "predict",
    "purge",
    "report",
    "run",
    "server",
    "site",
    "status",
    "sweep",
    "train",
    "train_more",
    "unlearn",
]


def run(
    conf: str | Path = DEFAULT_PRESET,
    *,
    out: str | Path | None = None,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Train, unlearn one site, recover, audit and report. Resumes `out` if it was interrupted."""
    folder = None if out is None else run_folder(out)
    return _summary(
        launch("run", load_settings(conf, _sent_to(connection, overrides)), folder, progress, conf)
    )


def inspect(
    conf: str | Path = DEFAULT_PRESET, *, overrides: Sequence[str] = (), progress: bool = True
) -> Inspection:
    """Decode the data into the cache, and describe it. Unreadable images are in the result, not raised."""
    with display(progress) as screen:
        return inspect_data(load_settings(conf, overrides), screen.show)


def train(
    conf: str | Path = DEFAULT_PRESET,
    *,
    out: str | Path,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Train by FedAvg on all sites. Resumes `out` if it was interrupted, and leaves it alone if finished."""
    settings = load_settings(conf, _sent_to(connection, overrides))
    return _summary(launch("train", settings, run_folder(out), progress))


def unlearn(
    run: str | Path,
    *,
    site: str | Sequence[str],
    patients: str | Sequence[str] | None = None,
    images: str | Path | None = None,
    classes: str | Sequence[str] | None = None,
    method: str | None = None,
    reference: str | None = None,
    insist: bool = False,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Remove the influence of one site, or several, from the run's current model.

    With `patients`, `classes` or `images`, which is a file that lists them, only those leave the site.
    `method` defaults to the run's own. `reference` goes into the record.
    `insist` takes a model whose validation score has collapsed.
    """
    folder = run_folder(run)
    named = {
        "unlearn.site": sites[0] if len(sites := _listed(site)) == 1 else sites,
        "unlearn.patients": None if patients is None else _listed(patients),
        "unlearn.classes": None if classes is None else _listed(classes),
        "unlearn.method": method and locate_class(method, Path.cwd()),
        "unlearn.reference": reference,
        "unlearn.insist": insist or None,
        "compute.connection": connection,
    }
    if images is not None:  # not among the others, since it comes back as an absolute path
        overrides = [*overrides, _override("unlearn.images", images)]
    settings = _with_arguments(run_settings.request_settings, folder, named, overrides)
    launch("unlearn", settings, folder, progress)
    return _summary(folder, covering_request(settings, folder))


def train_more(
    run: str | Path,
    *,
    to_round: int,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Train the current model on, without what has been removed, until it has had `to_round` rounds."""
    folder = run_folder(run)
    named = {"train-more.to-round": to_round, "compute.connection": connection}
    settings = _with_arguments(run_settings.stored_settings, folder, named, overrides)
    return _summary(launch("train-more", settings, folder, progress))


def audit(
    run: str | Path,
    *,
    retrains: int | None = None,
    rounds: int | None = None,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Gather evidence on the latest request, against `retrains` models and after `rounds` further rounds."""
    folder = run_folder(run)
    named = {"audit.retrains": retrains, "audit.rounds": rounds, "compute.connection": connection}
    settings = _with_arguments(run_settings.audit_settings, folder, named, overrides)
    return _summary(launch("audit", settings, folder, progress))


def compare(
    run: str | Path,
    *,
    sites: str | Sequence[str] = (),
    methods: str | Sequence[str] = (),
    seeds: Sequence[int] = (),
    retrains: int | None = None,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Comparison:
    """Try methods side by side, by default all. Each of `sites` leaves in turn. The current model stays."""
    return _compared("compare", run, sites, methods, seeds, (), retrains, connection, overrides, progress)


def sweep(
    run: str | Path,
    *,
    sites: str | Sequence[str] = (),
    vary: str | Sequence[str] = (),
    methods: str | Sequence[str] = (),
    seeds: Sequence[int] = (),
    retrains: int | None = None,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Comparison:
    """The same over settings, such as vary=["unlearn.alpha=0.2,2"]. By default, the paper's two ablations."""
    return _compared("sweep", run, sites, methods, seeds, vary, retrains, connection, overrides, progress)


def report(run: str | Path, *, out: str | Path | None = None, overrides: Sequence[str] = ()) -> Path:
    """Write the HTML page, by default as report.html in the run folder, and return its path."""
    folder = run_folder(run)
    run_settings.stored_settings(folder, overrides)
    path = folder.report if out is None else typed_path(out).absolute()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"{path} is not the name of an HTML file. Give one that ends in .html.")
    write_report(folder, path)
    return path


def purge(run: str | Path, *, overrides: Sequence[str] = ()) -> Summary:
    """Delete the models and caches that `status` lists as leftovers. Unlike the command, it does not ask."""
    folder = run_folder(run)
    run_settings.stored_settings(folder, overrides)
    run_settings.latest_request(folder)
    with folder.locked():
        purging.purge(folder)
        write_report(folder, folder.report)
    return _summary(folder)


def predict(
    run: str | Path,
    paths: str | Path | Iterable[str | Path],
    *,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> list[Prediction]:
    """Classify image files, and the images in folders, with the run's current model."""
    folder = run_folder(run)
    settings = run_settings.stored_settings(folder, overrides)
    with display(progress) as screen:
        files = prediction.find_images([paths] if isinstance(paths, str | Path) else paths, screen.show)
        return prediction.classify(folder, settings, files, screen.show)


def status(run: str | Path, *, overrides: Sequence[str] = ()) -> Summary:
    """What has happened in a run folder, with the scores of the latest request."""
    folder = run_folder(run)
    run_settings.stored_settings(folder, overrides)
    return _summary(folder)


def kit(
    out: str | Path,
    *,
    host: str,
    sites: Sequence[str],
    keys: Mapping[str, str | Path] | None = None,
    port: int = 8443,
    control_port: int = 8000,
    connection: str = "consortium",
) -> dict[str, Path]:
    """Write a deployment's starter kit, and return each site's folder. `keys` names their own public keys."""
    from iff_fcu_app.runtime.deployment.kit import write_kit

    folder = typed_path(out).absolute()
    return write_kit(folder, host, _listed(sites), keys or {}, port, control_port, connection)


def server(folder: str | Path) -> NoReturn:
    """Run the server of a kit's server folder, until it is interrupted."""
    from iff_fcu_app.runtime.deployment.server import run_server

    run_server(typed_path(folder).absolute(), _tell)


def site(folder: str | Path) -> NoReturn:
    """Run the site of one of a kit's site folders, until it is interrupted."""
    from iff_fcu_app.runtime.deployment.site import run_site

    run_site(typed_path(folder).absolute(), _tell)


def _compared(
    job: JobName,
    run: str | Path,
    sites: str | Sequence[str],
    methods: str | Sequence[str],
    seeds: Sequence[int],
    vary: str | Sequence[str],
    retrains: int | None,
    connection: str | None,
    overrides: Sequence[str],
    progress: bool,
) -> Comparison:
    folder = run_folder(run)
    named = {
        "compare.sites": _listed(sites) or None,
        "compare.methods": [locate_class(name, Path.cwd()) for name in _listed(methods)] or None,
        "compare.seeds": list(seeds) or None,
        "compare.vary": _listed(vary) or None,
        "audit.retrains": retrains,
        "compute.connection": connection,
    }
    settings = _with_arguments(run_settings.comparison_settings, folder, named, overrides)
    launch(job, settings, folder, progress)
    return write_comparison_files(folder, resolve_settings(job, settings, folder), sweep=job == "sweep")


def _sent_to(connection: str | None, overrides: Sequence[str]) -> Sequence[str]:
    return overrides if connection is None else [*overrides, _override("compute.connection", connection)]


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _listed(given: str | Sequence[str]) -> list[str]:
    return list(map(str, [given] if isinstance(given, str | int) else given))


def _override(key: str, value: object) -> str:
    text = list(map(str, value)) if isinstance(value, list) else str(value)
    return tomli_w.dumps({"v": text}).replace("v", key, 1)


def _summary(folder: RunFolder, leaving: Sequence[str] = ()) -> Summary:
    return summarise(folder, leaving, purging.find_stale_files(folder))


def _with_arguments(
    load: Callable[[RunFolder, Sequence[str]], Settings],
    folder: RunFolder,
    arguments: Mapping[str, object],
    overrides: Sequence[str],
) -> Settings:
    """Arguments are settings too. None means that one was not given."""
    given = {key: value for key, value in arguments.items() if value is not None}
    settings = load(folder, [*starmap(_override, given.items()), *overrides])
    for key, value in given.items():
        if (other := settings.flat()[key]) != value:
            raise InputError(f"The override {key}={other} contradicts '{value}'. Drop the override.")
    return settings
