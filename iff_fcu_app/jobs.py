"""Checks a job against its run folder. The commands do so before Flower starts, and the server again."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from iff_fcu_app.config import METHODS, Settings
from iff_fcu_app.config_io import overridden, typed_path
from iff_fcu_app.core.store import Request, RunFolder, SiteRecord
from iff_fcu_app.errors import InputError, abridged, unknown

JobName = Literal["run", "train", "unlearn"]
DEFAULT_PRESET = "digits"
DEFAULT_PARENT = Path("runs")
MAX_POOL_BYTES = 2**30


@dataclass(frozen=True)
class Plan:
    """What is left to do."""

    train: bool = False
    unlearn: bool = False
    retrain: bool = False
    gone: tuple[str, ...] = ()  # the sites that earlier requests removed

    def __bool__(self) -> bool:
        return self.train or self.unlearn or self.retrain


def run_folder(path: str | Path) -> RunFolder:
    return RunFolder(typed_path(path).absolute())


def new_run_folder(conf: str | Path) -> RunFolder:
    """Create runs/NAME or, if that is taken, runs/NAME-2 and so on."""
    name, number = Path(conf).stem, 1
    try:
        DEFAULT_PARENT.mkdir(exist_ok=True)
        while True:
            run = run_folder(DEFAULT_PARENT / (name if number == 1 else f"{name}-{number}"))
            try:
                run.path.mkdir()
                return run
            except FileExistsError:
                number += 1
    except OSError as error:
        raise InputError(
            f"Cannot create {error.filename}: {error.strerror}. Name a folder with --out."
        ) from None


def stored_settings(run: RunFolder, overrides: Iterable[str]) -> Settings:
    """A run's own settings, with overrides that leave the past alone."""
    return _carried_over(run, run.manifest().settings, overrides)


def request_settings(run: RunFolder, overrides: Sequence[str]) -> Settings:
    """The same, but a repeated request keeps its own: a resumed `fcu` must not turn into `iff-fcu`."""
    settings = stored_settings(run, overrides)
    for request in run.requests():
        if request.site == settings.unlearn.site:
            return _carried_over(run, request.record.settings, overrides)
    return settings


def _carried_over(run: RunFolder, earlier: Settings, overrides: Iterable[str]) -> Settings:
    table = earlier.table()
    # These describe the machine, and the folder may have moved to another.
    del table["compute"]["device"], table["compute"]["workers"]
    settings = overridden(table, overrides)
    if changes := _changes(earlier.of_training(), settings.of_training()):
        raise InputError(f"{run.path} was trained with {changes}. That cannot change: drop the override.")
    return settings


def plan(job: JobName, settings: Settings, run: RunFolder | None) -> Plan:
    """`run` is None for a folder that is still to be chosen."""
    if job != "train":
        _check_request(settings)
    if run is not None:
        _check_folder(run, settings)
    untrained = run is None or not run.origin.finished
    requests = run.requests() if run else []
    gone = tuple(request.site for request in requests if request.stage.finished)
    if job == "train":
        return Plan(train=untrained, gone=gone)
    if job == "unlearn":
        if untrained:
            raise InputError("The run's training has not finished. Repeat its `iff-fcu train` command first.")
        return Plan(unlearn=_is_pending(settings, requests), gone=gone)

    # `run` is the training, the first request and its reference retrains.
    if len(requests) > 1 or (requests and requests[0].site != settings.unlearn.site):
        raise InputError(
            f"The run folder has requests for {abridged([request.site for request in requests])}, but "
            f"`run` stands for one, with unlearn.site = {settings.unlearn.site}. "
            "Use `iff-fcu unlearn` for one more, or another --out for a new run."
        )
    retrain = settings.audit.retrains > (len(requests[0].finished_retrains()) if requests else 0)
    # Only the site itself can measure a retrain's Error^f.
    return Plan(untrained, _is_pending(settings, requests), retrain, () if retrain else gone)


def brokers_images(settings: Settings) -> bool:
    return settings.unlearn.method == "iff-fcu" and settings.unlearn.p_mixup > 0


def check_same_data(run: RunFolder, sites: Mapping[str, SiteRecord]) -> None:
    if run.begun:
        known = run.manifest().sites
        if changed := [name for name, site in sites.items() if site != known[name]]:
            raise InputError(
                f"The images or labels of {abridged(changed)} are not those that {run.path} was trained on. "
                "Restore them, or point data.path to the original data."
            )


def _check_request(settings: Settings) -> None:
    options, size = settings.unlearn, settings.data.image_size
    if options.method not in METHODS:
        raise InputError(unknown("method", options.method, METHODS))
    if options.site not in settings.sites.names:
        raise InputError(unknown("site", options.site, settings.sites.names))
    if brokers_images(settings) and options.pool_size > (most := MAX_POOL_BYTES // (3 * size**2)):
        raise InputError(
            f"unlearn.pool-size = {options.pool_size} is over the limit of 1 GiB of images. "
            f"At {size} px, use at most {most}."
        )


def _check_folder(run: RunFolder, settings: Settings) -> None:
    if run.begun:
        if changes := _changes(run.manifest().settings.of_training(), settings.of_training()):
            raise InputError(
                f"{run.path} belongs to other settings: it has {changes}. "
                "Use its settings to resume it, or another --out for a new run."
            )
        if run.requests():
            run.origin.result()  # raises if it is lost: training again would bring removed sites back
    elif run.path.exists() and not run.is_empty():
        raise InputError(f"{run.path} exists and is not a run folder. Name a new or empty folder.")


def _is_pending(settings: Settings, requests: list[Request]) -> bool:
    site = settings.unlearn.site
    for request in requests:
        if request.site == site and request.stage.finished:
            if changes := _changes(request.record.settings.of_request(), settings.of_request()):
                raise InputError(
                    f"{site} has already been removed, with {changes}. That cannot be undone. "
                    "To try other settings, start another run."
                )
            return False
    if requests and not requests[-1].stage.finished and requests[-1].site != site:
        raise InputError(
            f"The request for {requests[-1].site} has not finished. Repeat that one first or, "
            f"if it was a mistake, delete {requests[-1].stage.folder}."
        )
    if sum(request.stage.finished for request in requests) == settings.sites.count - 1:
        raise InputError(f"{site} is the last site, so nothing would remain. Delete the run folder instead.")
    return True


def _changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return abridged([f"{key} = {before.get(key)!r} (not {after.get(key)!r})" for key in keys], 6)
