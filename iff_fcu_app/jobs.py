"""Checks a job against its run folder. The commands do so before Flower starts, and the server again."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from iff_fcu_app.config import METHODS, Settings
from iff_fcu_app.config_io import overridden, typed_path
from iff_fcu_app.core.files import file_digest
from iff_fcu_app.core.store import Request, RunFolder
from iff_fcu_app.errors import InputError, abridged, unknown
from iff_fcu_app.roster import Roster, SiteRecord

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
    roster: Roster | None = None  # of a run that has begun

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
        _check_folder(job, run, settings)
    manifest = run.manifest() if run and run.begun else None
    names = tuple(manifest.sites) if manifest else settings.sites.generated_names
    if names:  # or else only the data can tell
        settings = with_leaving_site(job, settings, names)
    untrained = run is None or not run.origin.finished
    requests = run.requests() if run else []
    gone = tuple(request.site for request in requests if request.stage.finished)
    roster = Roster(classes=manifest.classes, sites=names, gone=gone) if manifest else None
    if job == "train":
        return Plan(train=untrained, roster=roster)
    if job == "unlearn":
        if untrained:
            raise InputError("The run's training has not finished. Repeat its `iff-fcu train` command first.")
        return Plan(unlearn=_is_pending(settings, requests, len(names)), roster=roster)

    # `run` is the training, the first request and its reference retrains.
    if len(requests) > 1 or (requests and requests[0].site != settings.unlearn.site):
        raise InputError(
            f"The run folder has requests for {abridged([request.site for request in requests])}, but "
            f"`run` stands for one, with unlearn.site = {settings.unlearn.site}. "
            "Use `iff-fcu unlearn` for one more, or another --out for a new run."
        )
    retrain = settings.audit.retrains > (len(requests[0].finished_retrains()) if requests else 0)
    if roster and retrain:  # only the site itself can measure a retrain's Error^f
        roster = roster.model_copy(update={"gone": ()})
    return Plan(untrained, _is_pending(settings, requests, len(names)), retrain, roster)


def with_leaving_site(job: JobName, settings: Settings, names: Sequence[str]) -> Settings:
    """Checks unlearn.site. In `run`, which is an experiment, it defaults to the first site."""
    if job == "train":
        return settings
    site = settings.unlearn.site or (names[0] if job == "run" else "")
    if site not in names:
        raise InputError(unknown("site", site, names))
    return settings.model_copy(update={"unlearn": settings.unlearn.model_copy(update={"site": site})})


def brokers_images(settings: Settings) -> bool:
    return settings.unlearn.method == "iff-fcu" and settings.unlearn.p_mixup > 0


def changed_sites(run: RunFolder, settings: Settings, sites: Mapping[str, SiteRecord]) -> tuple[str, ...]:
    """The sites whose data is not what the run was trained on. Refuses them, unless they are accepted."""
    known = run.manifest().sites if run.begun else sites
    changed = tuple(name for name, site in sites.items() if site.digest != known[name].digest)
    # Generated sites are dealt afresh from changed data, so the leaving site's images would move to others.
    acceptable = settings.sites.split == "column" and run.origin.finished
    if changed and not (acceptable and settings.unlearn.accept_changed_data):
        details = [f"{name}: {_difference(known[name], sites[name])}" for name in changed]
        accept = " To go on with the data as it is now, add --set unlearn.accept-changed-data=true."
        raise InputError(
            f"The images or labels of {abridged(changed)} are not those that {run.path} was trained on. "
            f"Restore them, or point data.path to the original data.{accept if acceptable else ''}\n  "
            + abridged(details, separator="\n  ")
        )
    return changed


def _difference(before: SiteRecord, now: SiteRecord) -> str:
    if before.size != now.size:
        return f"it had {before.size:,} images, and now has {now.size:,}"
    return "as many images, but other " + (
        "files or labels" if before.counts == now.counts else "labels or splits"
    )


def _check_request(settings: Settings) -> None:
    options, size = settings.unlearn, settings.data.image_size
    if options.method not in METHODS:
        raise InputError(unknown("method", options.method, METHODS))
    if brokers_images(settings) and options.pool_size > (most := MAX_POOL_BYTES // (3 * size**2)):
        raise InputError(
            f"unlearn.pool-size = {options.pool_size} is over the limit of 1 GiB of images. "
            f"At {size} px, use at most {most}."
        )


def _check_folder(job: JobName, run: RunFolder, settings: Settings) -> None:
    if run.begun:
        if changes := _changes(run.manifest().settings.of_training(), settings.of_training()):
            raise InputError(
                f"{run.path} belongs to other settings: it has {changes}. "
                "Use its settings to resume it, or another --out for a new run."
            )
        checkpoint = Path(settings.model.checkpoint)
        if (
            job != "unlearn"
            and checkpoint.is_file()
            and file_digest(checkpoint) != run.manifest().checkpoint_digest
        ):
            raise InputError(f"{run.path} began with another version of {checkpoint}. Use another --out.")
        if run.requests():
            run.origin.result()  # raises if it is lost: training again would bring removed sites back
    elif run.path.exists() and not run.is_empty():
        raise InputError(f"{run.path} exists and is not a run folder. Name a new or empty folder.")


def _is_pending(settings: Settings, requests: list[Request], sites: int) -> bool:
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
    if sum(request.stage.finished for request in requests) == sites - 1:
        raise InputError(f"{site} is the last site, so nothing would remain. Delete the run folder instead.")
    return True


def _changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return abridged([f"{key} = {before.get(key)!r} (not {after.get(key)!r})" for key in keys], 6)
