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

# Starts the server with a run config, and yields a function that raises JobError once the server has ended.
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
    """Start a server under Flower, and return once it has done the job.

    Args:
        start: Starts the server, either in a simulation or at a SuperLink.
        job: The job's name.
        settings: Its resolved settings.
        run: Its run folder.
        show: Is called with each of the server's events.

    Raises:
        InputError: The server has refused the job.
        JobError: The job has failed, or the server has died or has not started in time.
    """
    show(Event(kind="progress", text=STARTING, total=1))
    workspace = Workspace()
    with (
        workspace.filled(job, settings, run.path) as run_config,
        workspace.events.open("rb") as events_file,
        start(workspace, run_config) as check_alive,
    ):
        for event in _follow_events(events_file, check_alive):
            if event.kind == "started":
                show(Event(kind="progress", text=STARTING, done=1, total=1))
            else:
                show(event)
            if event.kind == "done":
                return
            if event.kind == "refused":
                raise InputError(event.text)
            if event.kind == "failed":
                raise JobError(event.text)


@contextmanager
def _simulation(
    sites: PreparedSites,
    resources: Resources,
    log: IO[bytes],
    workspace: Workspace,
    run_config: dict[str, str],
) -> Iterator[Callable[[], None]]:
    """Start the simulation's process as a `Start` does, and kill all of its session when the block ends."""
    process = subprocess.Popen(
        [sys.executable, "-m", "iff_fcu_app.simulation", json.dumps(run_config)],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        cwd=workspace.app,
        env=workspace.environment(sites, resources),
        start_new_session=True,  # Ctrl-C cannot reach it, and the session identifies all that it starts
    )

    def check_alive() -> None:
        if process.poll() is not None:
            raise JobError("Flower's server process died, perhaps for lack of memory.")

    try:
        yield check_alive
    finally:
        processes.kill_session(process.pid)
        process.wait()


def _follow_events(file: IO[bytes], check_alive: Callable[[], None]) -> Iterator[Event]:
    """Yield the server's events as they are written, and raise JobError once the server has ended.

    Only the server's start has a time limit here. Once it has started, the server limits its own waits.
    """
    unfinished_line = b""
    failure = None
    deadline = time.monotonic() + START_SECONDS
    while True:
        *lines, unfinished_line = (unfinished_line + file.read()).split(b"\n")
        for line in lines:
            event = Event.model_validate_json(line)
            if event.kind == "started":
                deadline = float("inf")
            yield event
        if failure:  # raised only after one more read, since the last event may have come just before it
            raise failure
        time.sleep(POLL_SECONDS)
        try:
            check_alive()
        except JobError as error:
            failure = error
        if time.monotonic() > deadline:
            failure = JobError(f"Flower did not start the job within {START_SECONDS} seconds.")
