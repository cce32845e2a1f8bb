"""Runs one job on a private SuperLink, and reports how it really ended: `flwr run` exits 0 either way."""

import shlex
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

import psutil

from iff_fcu_app import preflight
from iff_fcu_app.config import Settings
from iff_fcu_app.core.events import Event
from iff_fcu_app.core.store import RunFolder
from iff_fcu_app.data.sites import PreparedSites
from iff_fcu_app.errors import InputError, JobError
from iff_fcu_app.guardian import Guardian
from iff_fcu_app.jobs import DONE_ALREADY, JobName, new_run_folder, plan, requests_of, resolved
from iff_fcu_app.report.progress import display
from iff_fcu_app.resources import Resources, usable_gpus
from iff_fcu_app.workspace import CONNECTION, Workspace, shared_memory_bytes

START_SECONDS = 300
POLL_SECONDS = 0.2
STARTING = "Starting Flower"


def launch(
    job: JobName, settings: Settings, run: RunFolder | None, conf: str | Path, progress: bool
) -> RunFolder:
    """Check everything, then do what is left of the job. Without `run`, `conf` names a new folder."""
    settings = resolved(job, settings, run)
    todo = plan(job, settings, run)
    with display(progress) as screen:
        if run and not todo:
            if settings.data.path != run.manifest().settings.data.path:
                preflight.check(job, todo, run, screen.show)
            screen.show(Event(kind="note", text=DONE_ALREADY))
            return run
        if run and run.busy():
            raise run.busy_error()
        usable_gpus(settings.compute)  # a missing GPU is told before the images are decoded
        notes: list[Event] = []

        def show_and_keep(event: Event) -> None:
            screen.show(event)
            notes.extend([event] if event.kind == "note" else [])

        if not (sites := preflight.check(job, todo, run, show_and_keep)):
            assert run
            screen.show(Event(kind="note", text=DONE_ALREADY))
            return run
        resources = Resources.of_machine(settings.compute, len(sites.names))
        run = run or new_run_folder(conf)

        with _open_log(run, job) as log:
            log.writelines(f"{note}\n" for note in notes)

            def show(event: Event) -> None:
                screen.show(event)
                log.write(f"{datetime.now(UTC):%H:%M:%S} iff-fcu: {str(event) or event.kind}\n")

            show(Event(kind="note", text=f"Run folder: {run.path}\n{resources}"))
            if any(each.partners == "brokered" for each in requests_of(todo)) and not shared_memory_bytes():
                warning = (
                    "/dev/shm has under 1 GiB free, so Ray may keep brokered images in /tmp while it runs."
                )
                show(Event(kind="note", text=warning))
            try:
                _run_on_flower(job, settings, sites, run, resources, log, show)
            except JobError as error:
                raise JobError(f"{error}\nThe log is {log.name}") from None
            except (KeyboardInterrupt, SystemExit):
                where = f" with --out {shlex.quote(str(run.path))}" if job in ("run", "train") else ""
                show(Event(kind="note", text=f"Stopped. The same command{where} resumes."))
                raise
    return run


def _open_log(run: RunFolder, job: JobName) -> IO[str]:
    path = run.logs / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{job}.log"
    try:
        run.logs.mkdir(parents=True, exist_ok=True)
        return path.open("a", encoding="utf-8", buffering=1)
    except OSError as error:
        raise InputError(f"Cannot write to {run.path}: {error.strerror}. Use a writable folder.") from None


def _run_on_flower(
    job: JobName,
    settings: Settings,
    sites: PreparedSites,
    run: RunFolder,
    resources: Resources,
    log: IO[str],
    show: Callable[[Event], None],
) -> None:
    with ExitStack() as stack:
        workspace, port = Workspace(), _free_port()
        stack.callback(workspace.remove)
        workspace.fill(job, settings, sites, run.path, port)
        guardian = Guardian(workspace.path, workspace.app, workspace.environment(resources.threads), log)
        stack.callback(guardian.close)

        show(Event(kind="progress", text=STARTING, total=1))
        deadline = time.monotonic() + START_SECONDS
        guardian.start(
            ["flower-superlink", "--insecure", "--simulation", "--host=127.0.0.1", f"--port={port}"]
        )
        while not _listens(port):
            _wait(guardian, deadline)
        config = [
            "--run-config",
            str(workspace.run_config),
            "--federation-config",
            resources.federation_config(),
        ]
        guardian.start(["flwr", "run", str(workspace.app), CONNECTION, "--stream", *config])

        for event in _follow(stack.enter_context(workspace.events.open("rb")), guardian, deadline):
            show(Event(kind="progress", text=STARTING, done=1, total=1) if event.kind == "started" else event)
            if event.kind == "done":
                return
            if event.kind in ("refused", "failed"):
                raise (InputError if event.kind == "refused" else JobError)(event.text)


def _follow(file: IO[bytes], guardian: Guardian, deadline: float) -> Iterator[Event]:
    """The server's events, as long as it lives. Once it has started, it limits its own waits."""
    pending, server, end = b"", None, None
    while True:
        *lines, pending = (pending + file.read()).split(b"\n")
        for event in map(Event.model_validate_json, lines):
            if event.kind == "started":
                server, deadline = event.pid, float("inf")
            yield event
        if end:  # raised only now, since the last event may have come just before it
            raise end
        try:
            _wait(guardian, deadline)
            if server and not psutil.pid_exists(server):
                raise JobError("Flower's server process died, perhaps for lack of memory.")
        except JobError as error:
            end = error


def _wait(guardian: Guardian, deadline: float) -> None:
    time.sleep(POLL_SECONDS)
    if not guardian.running():
        raise JobError("Flower stopped before the job was done.")
    if time.monotonic() > deadline:
        raise JobError(f"Flower did not start the job within {START_SECONDS} seconds.")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
