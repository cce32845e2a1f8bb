"""Runs a job's server in a process of Flower's, on Ray or at a SuperLink, and follows its events.

Flower reports success even when a job has failed, so the server writes its own events to a file.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import IO

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.events import Event, Show
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.sites import PreparedSites
from iff_fcu_app.jobs.planning.plan import JobName
from iff_fcu_app.runtime import processes
from iff_fcu_app.runtime.resources import Resources
from iff_fcu_app.runtime.workspace import Workspace

START_SECONDS = 300
POLL_SECONDS = 0.05
STARTING = "Starting Flower"

# Starts the server with a run config. What it yields raises JobError once that server has ended.
Start = Callable[[Workspace, dict[str, str]], AbstractContextManager[Callable[[], None]]]


def run_on_ray(
    sites: PreparedSites,
    resources: Resources,
    job: JobName,
    settings: Settings,
    run: RunFolder,
    log: IO[bytes],
    show: Show,
) -> None:
    """Run a job in Flower's simulation, on a private Ray or on a cluster.

    Args:
        sites: The sites, with their caches filled.
        resources: The workers, and what each one gets.
        job: The job's name.
        settings: Its resolved settings.
        run: Its run folder.
        log: The job's log, which gets all that Flower and Ray print.
        show: Is called with each of the server's events.
    """
    run_on_flower(partial(_simulation, sites, resources, log), job, settings, run, show)


def run_on_flower(start: Start, job: JobName, settings: Settings, run: RunFolder, show: Show) -> None:
    """Start a server with `start`, and return once it has done the job. See `run_on_ray` for the rest."""
    show(Event(kind="progress", text=STARTING, total=1))
    workspace = Workspace()
    with (
        workspace.filled(job, settings, run.path) as run_config,
        workspace.events.open("rb") as reports,
        start(workspace, run_config) as check_alive,
    ):
        for event in _follow(reports, check_alive):
            show(Event(kind="progress", text=STARTING, done=1, total=1) if event.kind == "started" else event)
            if event.kind == "done":
                return
            if event.kind in ("refused", "failed"):
                raise (InputError if event.kind == "refused" else JobError)(event.text)


@contextmanager
def _simulation(
    sites: PreparedSites,
    resources: Resources,
    log: IO[bytes],
    workspace: Workspace,
    run_config: dict[str, str],
) -> Iterator[Callable[[], None]]:
    process = subprocess.Popen(
        [sys.executable, "-m", "iff_fcu_app.simulation", json.dumps(run_config)],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        cwd=workspace.app,
        env=workspace.environment(sites, resources),
        start_new_session=True,  # out of reach of Ctrl-C, and by its session we know all that it starts
    )

    def check_alive() -> None:
        if process.poll() is not None:
            raise JobError("Flower's server process died, perhaps for lack of memory.")

    try:
        yield check_alive
    finally:
        processes.kill_session(process.pid)
        process.wait()


def _follow(file: IO[bytes], check_alive: Callable[[], None]) -> Iterator[Event]:
    """The server's events, as long as it lives. Once it has started, it limits its own waits."""
    pending, end, deadline = b"", None, time.monotonic() + START_SECONDS
    while True:
        *lines, pending = (pending + file.read()).split(b"\n")
        for event in map(Event.model_validate_json, lines):
            deadline = float("inf") if event.kind == "started" else deadline
            yield event
        if end:  # raised only now, since the last event may have come just before it
            raise end
        time.sleep(POLL_SECONDS)
        try:
            check_alive()
        except JobError as error:
            end = error
        if time.monotonic() > deadline:
            end = JobError(f"Flower did not start the job within {START_SECONDS} seconds.")
