"""Flower's entry point at the server: reads the run config, and reports how the job ended."""

import os
import shlex
import traceback
from typing import cast, get_args

from flwr.app import Context, UserConfig
from flwr.serverapp import Grid, ServerApp

from iff_fcu_app.config import Settings
from iff_fcu_app.config_io import load_settings
from iff_fcu_app.coordinator import carry_out
from iff_fcu_app.core.events import EVENTS_VARIABLE, Event, emit, note
from iff_fcu_app.core.store import RunFolder
from iff_fcu_app.errors import IffFcuError, InputError, unknown
from iff_fcu_app.guardian import end_with_guardian
from iff_fcu_app.jobs import DEFAULT_PRESET, JobName, new_run_folder, plan, run_folder
from iff_fcu_app.report.summary import summarise
from iff_fcu_app.report.tables import as_text
from iff_fcu_app.run_settings import audit_settings, request_settings

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    end_with_guardian()
    emit(Event(kind="started", pid=os.getpid()))
    try:
        job, settings, run = _read_run_config(context.run_config)
        carry_out(job, settings, run, grid)
    except IffFcuError as error:
        emit(Event(kind="refused" if isinstance(error, InputError) else "failed", text=str(error)))
        raise
    except Exception as error:
        emit(Event(kind="failed", text=f"{type(error).__name__}: {error}", detail=traceback.format_exc()))
        raise
    if EVENTS_VARIABLE not in os.environ:  # the launcher prints the table itself
        note(f"Results\n{as_text(summarise(run))}")
    emit(Event(kind="done"))


def _read_run_config(config: UserConfig) -> tuple[JobName, Settings, RunFolder]:
    name, conf, out, overrides = (str(config[key]) for key in ("job", "conf", "out", "set"))
    if name not in get_args(JobName):
        raise InputError(unknown("job", name, get_args(JobName)))
    job = cast(JobName, name)
    try:
        changes = shlex.split(overrides)
    except ValueError:
        raise InputError(f"The run config's set = {overrides!r} has unbalanced quotes.") from None
    if job in ("unlearn", "audit") and not out:
        raise InputError(f"The job '{job}' needs the run folder. Give its absolute path as out.")
    if job == "audit" and not conf:
        return job, audit_settings(run_folder(out), changes), run_folder(out)
    if job == "unlearn" and not conf:
        return job, request_settings(run_folder(out), changes), run_folder(out)
    settings = load_settings(conf or DEFAULT_PRESET, changes)
    if out:
        return job, settings, run_folder(out)
    plan(job, settings, None)  # so that bad input leaves no empty folder
    return job, settings, new_run_folder(conf or DEFAULT_PRESET)
