"""Flower's entry point at the server: reads the run config, and reports how the job ended."""

import os
import shlex
import signal
from pathlib import Path
from typing import cast, get_args

from flwr.app import Context, UserConfig
from flwr.serverapp import Grid, ServerApp

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.core.errors import InputError, describe_unknown
from iff_fcu_app.core.events import Event, emit, note, reporting
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.signing import KEY_VARIABLE
from iff_fcu_app.jobs.comparison_files import write_comparison_files
from iff_fcu_app.jobs.dispatch import run_job
from iff_fcu_app.jobs.planning.folders import new_run_folder, run_folder
from iff_fcu_app.jobs.planning.plan import (
    COMPARING,
    DEFAULT_PRESET,
    FROM_RECORDS,
    JobName,
    plan,
    resolve_settings,
)
from iff_fcu_app.jobs.planning.run_settings import (
    audit_settings,
    comparison_settings,
    contact_settings,
    request_settings,
    stored_settings,
)
from iff_fcu_app.report.export import as_terminal
from iff_fcu_app.report.summarising import summarise
from iff_fcu_app.report.terminal import as_text
from iff_fcu_app.runtime.processes import KEY_LINK, end_with_launcher
from strategies.transport.discovery import count_simulated_nodes

# The jobs that work on an existing run folder, each with the function that loads its settings from there.
SETTINGS_LOADERS = {
    "unlearn": request_settings,
    "audit": audit_settings,
    "train-more": stored_settings,
    "upgrade": contact_settings,
    "evaluate": contact_settings,
    "compare": comparison_settings,
    "sweep": comparison_settings,
}

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the job in the run config of `context` on the nodes of `grid`.

    If an `iff-fcu` command has launched the job, the job ends when that command does.
    """
    if scratch := context.run_config["launcher"]:
        try:
            # On this signal Flower ends the run, and drops its messages.
            end_with_launcher(Path(str(scratch)), lambda: os.kill(os.getpid(), signal.SIGTERM))
        except OSError:
            raise InputError(
                "The server cannot see the command's files. Run the command on the SuperLink's machine, "
                "as the same user."
            ) from None
    run_server_job(grid, context.run_config)


def run_server_job(grid: Grid, config: UserConfig) -> None:
    """Run the job that the run `config` describes on the nodes of `grid`, and report its start and end."""
    with reporting(str(config["launcher"])):
        emit(Event(kind="started"))
        if scratch := config["launcher"]:
            os.environ[KEY_VARIABLE] = str(Path(str(scratch), KEY_LINK).readlink())
        job, settings, run = _read_run_config(config, grid)
        run_job(job, settings, run, grid)
        if not config["launcher"]:  # a launcher prints the table itself
            note(f"Results\n{_results(job, settings, run)}")
    emit(Event(kind="done"))


def _results(job: JobName, settings: Settings, run: RunFolder) -> str:
    """Return a finished job's table as text. For a comparison, this also writes the table's files."""
    if job in COMPARING:
        comparison = write_comparison_files(run, resolve_settings(job, settings, run), sweep=job == "sweep")
        return as_terminal(comparison)
    if job == "evaluate":
        return f"They are in {run.evaluation.with_suffix('.html')}."
    return as_text(summarise(run, settings.leaving))


def _read_run_config(config: UserConfig, grid: Grid) -> tuple[JobName, Settings, RunFolder]:
    """Return the job that `config` describes, its settings and its run folder, which may be made here."""
    name = str(config["job"])
    conf = str(config["conf"])
    out = str(config["out"])
    overrides = str(config["set"])
    # A purge and the collecting of requests are halves of commands.
    names = [each for each in get_args(JobName) if config.get("launcher") or each not in FROM_RECORDS]
    if name not in names:
        raise InputError(describe_unknown("job", name, names))
    job = cast(JobName, name)
    try:
        changes = shlex.split(overrides)
    except ValueError:
        raise InputError(f"The run config's set = {overrides!r} has unbalanced quotes.") from None
    for key, value in config.items():
        if (key == "seed" or "." in key) and value != "":
            changes.append(f"{key}={value}")
    if job in SETTINGS_LOADERS and not out:
        raise InputError(f"The job '{job}' needs the run folder. Give its absolute path as out.")
    if job in SETTINGS_LOADERS and not conf:
        run = run_folder(out)
        return job, SETTINGS_LOADERS[job](run, changes), run
    settings = load_settings(conf or DEFAULT_PRESET, changes)
    sites = settings.sites
    if (
        not (config["launcher"] or settings.deployed or "count" in sites.model_fields_set)
        and sites.generated_names
    ):
        # Flower decides the number of nodes, so a simulation that names no number of sites takes that.
        settings = load_settings(
            conf or DEFAULT_PRESET, [*changes, f"sites.count={count_simulated_nodes(grid)}"]
        )
    if out:
        return job, settings, run_folder(out)
    plan(job, resolve_settings(job, settings, None), None)  # so that bad input leaves no empty folder
    return job, settings, new_run_folder(conf or DEFAULT_PRESET)
