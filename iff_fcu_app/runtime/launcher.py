"""Checks a job, chooses where it runs, and keeps its log."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import IO

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, JobError, abridged
from iff_fcu_app.core.events import Event, Show, as_progress
from iff_fcu_app.core.store import signing
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.assignment import sites_in_data
from iff_fcu_app.jobs.planning import preflight
from iff_fcu_app.jobs.planning.folders import new_run_folder
from iff_fcu_app.jobs.planning.plan import DONE_ALREADY, JobName, Plan, plan, resolve_settings
from iff_fcu_app.report.progress import display
from iff_fcu_app.runtime.flower_job import run_on_flower, run_on_ray
from iff_fcu_app.runtime.resources import Resources, usable_gpus


@dataclass(frozen=True)
class _Backend:
    """The place where a job will run, once it has passed its checks.

    Attributes:
        description: Tells the user where the job runs.
        execute: Runs the job, given the run folder, the log and the function that shows events.
    """

    description: str
    execute: Callable[[RunFolder, IO[bytes], Show], None]


def launch(
    job: JobName, settings: Settings, run: RunFolder | None, progress: bool, conf: str | Path = ""
) -> RunFolder:
    """Check a job, take the steps that it still needs, and return its run folder.

    Args:
        job: The job's name.
        settings: Its settings.
        run: Its run folder, or None for a new one under runs/.
        progress: Whether to show progress on stderr.
        conf: The preset or the settings file, after which a new folder is named.
    """
    settings = resolve_settings(job, settings, run)
    job_plan = plan(job, settings, run)
    # Moving bars would overwrite a debugger's prompt.
    with display(progress, bars=settings.compute.backend != "local") as screen:
        if run and not job_plan:
            # Even a finished job checks that data at a new path is the data that the run was trained on.
            if not settings.deployed and settings.data.path != run.manifest().settings.data.path:
                preflight.check(job, job_plan, run, screen.show)
            screen.show(Event(kind="note", text=DONE_ALREADY))
            return run
        if run and run.busy():
            raise run.busy_error()
        signing.private_key()  # raises now if the records could not be signed
        if run and job_plan.more and settings.train_more.accept_new_data:
            settings = preflight.with_new_sites(settings, run, _available_sites(settings, screen.show))
            job_plan = plan(job, settings, run)

        notes: list[Event] = []  # for the log, which is opened only once the checks have passed

        def show_and_keep(event: Event) -> None:
            screen.show(event)
            if event.kind == "note":
                notes.append(event)

        if settings.deployed:
            backend: _Backend | None = _deployed_backend(job, settings, job_plan, run, show_and_keep)
        else:
            backend = _simulated_backend(job, settings, job_plan, run, show_and_keep)
        run = run or new_run_folder(conf)
        if backend:
            _execute(backend, job, run, notes, screen.show)
        else:
            screen.show(Event(kind="note", text=DONE_ALREADY))
    return run


def _available_sites(settings: Settings, show: Show) -> Sequence[str]:
    """Return the names of all sites that could take part: the registered ones, or those in the data."""
    if settings.deployed:
        from iff_fcu_app.runtime.deployment.connection import Connection  # which imports Flower

        return Connection(settings.compute.connection).sites()
    return settings.sites.generated_names or sites_in_data(settings.data, as_progress(show))


def _deployed_backend(
    job: JobName, settings: Settings, job_plan: Plan, run: RunFolder | None, show: Show
) -> _Backend:
    """Check a job against the sites of its connection, and return the backend that sends it there."""
    from iff_fcu_app.runtime.deployment.connection import Connection  # which imports Flower

    connection = Connection(settings.compute.connection)
    nodes = connection.sites()
    names = preflight.check_deployment(job, job_plan, run, nodes)
    if unused := [node for node in nodes if node and node not in names]:
        text = f"Registered, but not in this run: {abridged(unused, 30)}."
        show(Event(kind="note", text=f"{text} `iff-fcu train-more --accept-new-data` lets a site join."))

    def execute(run: RunFolder, log: IO[bytes], show: Show) -> None:
        run_on_flower(connection.running, job, settings.changed("sites", names=names), run, show)

    return _Backend(f"Connection: {connection}.", execute)


def _simulated_backend(
    job: JobName, settings: Settings, job_plan: Plan, run: RunFolder | None, show: Show
) -> _Backend | None:
    """Check a simulated job and prepare its data, and return Ray's backend or the local one.

    The result is None if all the images that a request names have been removed before.
    """
    usable_gpus(settings.compute)  # raises for a missing GPU now, before the images are decoded
    sites = preflight.check(job, job_plan, run, show)
    if not sites:
        return None
    resources = Resources.of_machine(settings.compute, len(sites.names))
    if settings.compute.backend == "ray":
        return _Backend(str(resources), partial(run_on_ray, sites, resources, job, settings))

    from iff_fcu_app.runtime.local import run_locally  # which imports Flower and PyTorch

    description = f"The sites take turns in this process. Threads: {resources.threads}."
    return _Backend(description, partial(run_locally, sites, resources, job, settings))


def _execute(backend: _Backend, job: JobName, run: RunFolder, notes: list[Event], on_screen: Show) -> None:
    """Run the job on its backend, with a log that starts with the `notes` from the checks."""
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
