"""Runs one job, in a simulation or on a Flower connection, and reports how it really ended."""

import json
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import IO

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.events import Event
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.sites import PreparedSites
from iff_fcu_app.jobs.planning import preflight
from iff_fcu_app.jobs.planning.plan import DONE_ALREADY, JobName, new_run_folder, plan, resolved
from iff_fcu_app.report.progress import display
from iff_fcu_app.runtime import processes
from iff_fcu_app.runtime.resources import Resources, usable_gpus
from iff_fcu_app.runtime.workspace import Workspace

START_SECONDS = 300
POLL_SECONDS = 0.05
STARTING = "Starting Flower"

Show = Callable[[Event], None]
# Starts the server with a run config. What it yields raises JobError once that server has ended.
Start = Callable[[Workspace, dict[str, str]], AbstractContextManager[Callable[[], None]]]


def launch(
    job: JobName, settings: Settings, run: RunFolder | None, progress: bool, conf: str | Path = ""
) -> RunFolder:
    """Check everything, then do what is left of the job. Without `run`, `conf` names a new folder."""
    settings = resolved(job, settings, run)
    todo = plan(job, settings, run)
    with display(progress) as screen:
        if run and not todo:
            if not settings.deployed and settings.data.path != run.manifest().settings.data.path:
                preflight.check(job, todo, run, screen.show)
            screen.show(Event(kind="note", text=DONE_ALREADY))
            return run
        if run and run.busy():
            raise run.busy_error()
        notes: list[Event] = []

        def show_and_keep(event: Event) -> None:
            screen.show(event)
            notes.extend([event] if event.kind == "note" else [])

        if settings.deployed:
            from iff_fcu_app.runtime.deployment.connection import Connection  # which imports Flower

            connection, sites = Connection(settings.compute.connection), None
            names = preflight.check_deployment(job, todo, run, connection.sites())
            settings, where = settings.changed("sites", names=names), f"Connection: {connection}."
        else:
            usable_gpus(settings.compute)  # a missing GPU is told before the images are decoded
            if not (sites := preflight.check(job, todo, run, show_and_keep)):
                assert run
                screen.show(Event(kind="note", text=DONE_ALREADY))
                return run
            where = str(resources := Resources.of_machine(settings.compute, len(sites.names)))
        run = run or new_run_folder(conf)

        with _open_log(run, job) as log:

            def show(event: Event) -> None:
                screen.show(event)
                _write(log, f"{datetime.now(UTC):%H:%M:%S} iff-fcu: {str(event) or event.kind}")

            for note in notes:
                _write(log, str(note))
            show(Event(kind="note", text=f"Run folder: {run.path}\n{where}"))
            try:
                start = partial(_simulation, sites, resources, log) if sites else connection.running
                _run_on_flower(job, settings, start, run, show)
            except JobError as error:
                raise JobError(f"{error}\nThe log is {log.name}") from None
            except (KeyboardInterrupt, SystemExit):
                where = f" with --out {shlex.quote(str(run.path))}" if job in ("run", "train") else ""
                show(Event(kind="note", text=f"Stopped. The same command{where} resumes."))
                raise
    return run


def _open_log(run: RunFolder, job: JobName) -> IO[bytes]:
    path = run.logs / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{job}.log"
    try:
        run.logs.mkdir(parents=True, exist_ok=True)
        return path.open("ab", buffering=0)
    except OSError as error:
        raise InputError(
            f"Cannot write to {run.path}: {error.strerror}. Use a writable folder that has room."
        ) from None


def _write(log: IO[bytes], line: str) -> None:
    with suppress(OSError):  # on a full disk, the server's own report says more
        log.write(f"{line}\n".encode())


def _run_on_flower(job: JobName, settings: Settings, start: Start, run: RunFolder, show: Show) -> None:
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
