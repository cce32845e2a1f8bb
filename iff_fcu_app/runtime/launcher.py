"""Checks a job, chooses where it runs, and keeps its log."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import IO

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.events import Event, Show
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.planning import preflight
from iff_fcu_app.jobs.planning.plan import DONE_ALREADY, JobName, Plan, new_run_folder, plan, resolve_settings
from iff_fcu_app.report.progress import display
from iff_fcu_app.runtime.flower_job import run_on_flower, run_on_ray
from iff_fcu_app.runtime.resources import Resources, usable_gpus


@dataclass(frozen=True)
class _Backend:
    """Where a job that has passed its checks will run."""

    description: str
    execute: Callable[[RunFolder, IO[bytes], Show], None]  # takes the run folder, the log and the display


def launch(
    job: JobName, settings: Settings, run: RunFolder | None, progress: bool, conf: str | Path = ""
) -> RunFolder:
    """Check everything, do what is left of a job, and return its run folder.

    Args:
        job: The job's name.
        settings: Its settings.
        run: Its run folder, or None for a new one under runs/.
        progress: Whether to show progress on stderr.
        conf: The preset or the settings file, after which a new folder is named.
    """
    settings = resolve_settings(job, settings, run)
    todo = plan(job, settings, run)
    # Moving bars would overwrite a debugger's prompt.
    with display(progress, bars=settings.compute.backend != "local") as screen:
        if run and not todo:
            if not settings.deployed and settings.data.path != run.manifest().settings.data.path:
                preflight.check(job, todo, run, screen.show)
            screen.show(Event(kind="note", text=DONE_ALREADY))
            return run
        if run and run.busy():
            raise run.busy_error()

        notes: list[Event] = []  # for the log, which is opened only once the checks have passed

        def show_and_keep(event: Event) -> None:
            screen.show(event)
            if event.kind == "note":
                notes.append(event)

        if settings.deployed:
            backend: _Backend | None = _real_sites(job, settings, todo, run)
        else:
            backend = _simulated_sites(job, settings, todo, run, show_and_keep)
        run = run or new_run_folder(conf)
        if backend:
            _execute(backend, job, run, notes, screen.show)
        else:
            screen.show(Event(kind="note", text=DONE_ALREADY))
    return run


def _real_sites(job: JobName, settings: Settings, todo: Plan, run: RunFolder | None) -> _Backend:
    from iff_fcu_app.runtime.deployment.connection import Connection  # which imports Flower

    connection = Connection(settings.compute.connection)
    names = preflight.check_deployment(job, todo, run, connection.sites())

    def execute(run: RunFolder, log: IO[bytes], show: Show) -> None:
        run_on_flower(connection.running, job, settings.changed("sites", names=names), run, show)

    return _Backend(f"Connection: {connection}.", execute)


def _simulated_sites(
    job: JobName, settings: Settings, todo: Plan, run: RunFolder | None, show: Show
) -> _Backend | None:
    """None if the images that a request names have all been removed before."""
    usable_gpus(settings.compute)  # a missing GPU is told before the images are decoded
    sites = preflight.check(job, todo, run, show)
    if not sites:
        return None
    resources = Resources.of_machine(settings.compute, len(sites.names))
    if settings.compute.backend == "ray":
        return _Backend(str(resources), partial(run_on_ray, sites, resources, job, settings))

    from iff_fcu_app.runtime.local import run_locally  # which imports Flower and PyTorch

    description = f"The sites take turns in this process. Threads: {resources.threads}."
    return _Backend(description, partial(run_locally, sites, resources, job, settings))


def _execute(backend: _Backend, job: JobName, run: RunFolder, notes: list[Event], on_screen: Show) -> None:
    with _open_log(run, job) as log:

        def show(event: Event) -> None:
            on_screen(event)
            _write(log, f"{datetime.now(UTC):%H:%M:%S} iff-fcu: {str(event) or event.kind}")

        for note in notes:
            _write(log, str(note))
        show(Event(kind="note", text=f"Run folder: {run.path}\n{backend.description}"))
        try:
            backend.execute(run, log, show)
        except JobError as error:
            # A fault in this process stays the cause, for a debugger.
            raise JobError(f"{error}\nThe log is {log.name}") from error.__cause__
        except (KeyboardInterrupt, SystemExit):
            where = f" with --out {shlex.quote(str(run.path))}" if job in ("run", "train") else ""
            show(Event(kind="note", text=f"Stopped. The same command{where} resumes."))
            raise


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
