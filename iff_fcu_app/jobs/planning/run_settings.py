"""Builds the settings of a command that works on an existing run folder."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import MAX_RETRAINS, Settings, short_name
from iff_fcu_app.core.config_io import apply_overrides
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import Ticket
from iff_fcu_app.core.store.request import Request, join_names
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.jobs.planning.forget_set import names_a_part, who_leaves

# The fields of `data` that say how a table or a folder is read.
READING = {
    *("path_column", "label_column", "mask_column", "site_column", "group_column", "group_folder"),
    *("images", "masks", "mask_values", "exclude", "class_columns", "label_map", "split_map"),
}


def stored_settings(run: RunFolder, overrides: Iterable[str]) -> Settings:
    """Return the settings that `run` was trained with, changed by `overrides`.

    Raises:
        InputError: The folder is no run folder, or an override is not valid or would change the training.
    """
    return _carried_over(run, run.manifest().settings, overrides)


def request_settings(run: RunFolder, overrides: Sequence[str]) -> Settings:
    """Return the settings of the request that `overrides` describe in `run`.

    A new request starts from the run's settings. A repeated request starts from those of its last attempt,
    so that a request with `fcu` does not fall back to the run's `iff-fcu`. If it names another method, the
    method's settings start from the run's again.
    """
    settings = stored_settings(run, overrides)
    run.check_record(models=False)
    as_recorded, _ = who_leaves(settings, run)
    attempt = _last_attempt(run, as_recorded.leaving)
    if not attempt:
        return settings
    earlier = attempt.record.settings
    repeated = _carried_over(run, earlier.with_leaving(settings.leaving), overrides)
    if short_name(repeated.unlearn.method) == short_name(earlier.unlearn.method):
        return repeated
    return repeated.model_copy(
        update={"unlearn": settings.unlearn, "recover": settings.recover, "options": settings.options}
    )


def _last_attempt(run: RunFolder, leaving: tuple[str, ...]) -> Request | None:
    """Return the last attempt to remove `leaving`. A withheld attempt counts only if all were withheld."""
    attempts = [request for request in run.requests() if request.leaving == leaving]
    not_withheld = [request for request in attempts if request.open or request.record.served]
    candidates = not_withheld or attempts
    return candidates[-1] if candidates else None


def audit_settings(run: RunFolder, overrides: Sequence[str]) -> Settings:
    """Return the settings of a request in `run`, changed by `overrides`, for its audit.

    The request is the latest, unless the `overrides` name another by `unlearn.site`. By default, the audit
    uses every finished retrain, and as many further rounds as the request's last audit did.

    Raises:
        InputError: No such request has been served, or an override would change the request's model.
    """
    latest = latest_request(run).record
    record = _request_that_removed(run, _carried_over(run, latest.settings, overrides).leaving).record
    retrains = max(record.settings.audit.retrains, len(run.retrains(latest.remaining).finished()))
    rounds = record.settings.audit.rounds
    if record.audit:
        # After further training no retrain is finished any more, but the audit should use as many as before.
        retrains = max(retrains, record.audit.retrains)
        rounds = record.audit.rounds
    # The latest request knows best where the data and the sites are today.
    places = {section: getattr(latest.settings, section) for section in ("data", "model", "sites", "compute")}
    defaults = [f"audit.retrains={retrains}", f"audit.rounds={rounds}"]
    settings = _carried_over(run, record.settings.model_copy(update=places), [*defaults, *overrides])
    settings = settings.changed("unlearn", site=record.settings.unlearn.site)
    changed = describe_changes(
        registry.deciding_settings(record.settings), registry.deciding_settings(settings)
    )
    if changed:
        raise InputError(
            f"The request was served with {changed}. An audit cannot change that: drop the override."
        )
    return settings


def _request_that_removed(run: RunFolder, names: Sequence[str]) -> Request:
    """Return the served request that removed the sites or the part in `names`, perhaps among others."""
    served = run.served()
    for request in served:
        if names and (set(names) <= set(request.leaving) or list(names) == [request.site]):
            return request
    removed = abridged([f"'{name}'" for request in served for name in request.leaving], 30)
    raise InputError(f"No request has removed '{join_names(names)}'. To audit one, name one of: {removed}.")


def contact_settings(run: RunFolder, overrides: Sequence[str]) -> Settings:
    """Return the settings of `run`, changed by `overrides`, with the places of its last request."""
    settings = run.manifest().settings
    if latest := run.latest():
        used = latest.record.settings
        settings = settings.model_copy(
            update={"data": used.data, "model": used.model, "compute": used.compute}
        )
    return _carried_over(run, settings, overrides)


def tickets_to_serve(run: RunFolder) -> list[Ticket]:
    """Return the filed requests that `unlearn --filed` stands for.

    Those are the ones of an unserved attempt, or else all that wait. If none does, they are the ones of the
    latest request, so that the command can be repeated.

    Raises:
        InputError: No site has filed a request.
    """
    last = run.requests()[-1].record if run.requests() else None
    ids = {ticket for filing in last.filings for ticket in filing.tickets} if last else set()
    of_last = [ticket for ticket in run.tickets() if ticket.id in ids]
    tickets = of_last if last and of_last and not last.served else run.waiting_tickets() or of_last
    if not tickets:
        raise InputError(
            "No site that is online has filed a request that waits. A site files one with `iff-fcu request`."
        )
    return tickets


def comparison_settings(run: RunFolder, overrides: Sequence[str]) -> Settings:
    """Return the settings of `run`, changed by `overrides`, for a comparison.

    By default, the comparison uses as many retrains as are finished for every one of its leaving sites, and
    at least one for each seed.
    """
    settings = stored_settings(run, overrides)
    remaining = run.timeline().remaining()
    of_parts = names_a_part(settings) or settings.compare.share
    sites = settings.compare.sites or (() if of_parts else settings.leaving)
    finished_counts = []
    for site in () if of_parts or settings.compare.vary_partition else sites:
        others = {name: digest for name, digest in remaining.items() if name != site}
        finished_counts.append(len(run.retrains(others).finished()))
    finished_for_all = min(finished_counts, default=0)
    # Each partition has retrains of its own.
    seed_count = 1 if settings.compare.vary_partition else len(set(settings.compare.seeds))
    retrains = max(run.manifest().settings.audit.retrains, finished_for_all, seed_count, 1)
    settings = stored_settings(run, [f"audit.retrains={min(retrains, MAX_RETRAINS)}", *overrides])
    return settings.changed("compare", sites=tuple(sites))


def latest_request(run: RunFolder) -> Request:
    """Return the latest served request in `run`, or raise InputError if it has none."""
    run.manifest()  # raises if this is no run folder
    latest = run.latest()
    if not latest:
        raise InputError(f"No site has been removed from {run.path}. Run `iff-fcu unlearn` first.")
    return latest


def _carried_over(run: RunFolder, earlier: Settings, overrides: Iterable[str]) -> Settings:
    """Return an `earlier` job's settings for a new job, and refuse `overrides` that change the training."""
    table = earlier.table()
    # These describe the machine, and the folder may have moved to another.
    for key in ("device", "workers", "ray-address", "site-cpus", "site-gpus"):
        del table["compute"][key]
    # These hold for one job only, and never pass to the next.
    for key in registry.OF_ONE_REQUEST:
        del table["unlearn"][key]
    del table["compute"]["quorum"], table["train"]["insist"], table["train-more"], table["evaluate"]
    settings = apply_overrides(table, overrides)
    if changed := describe_changes(earlier.of_training(), settings.of_training()):
        raise InputError(f"{run.path} was trained with {changed}. That cannot change: drop the override.")
    return settings


def describe_changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    """Return the settings that differ as "KEY = `before` (not `after`)", or "" if there are none."""
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return abridged([f"{key} = {before.get(key)!r} (not {after.get(key)!r})" for key in keys], 6)


def outside_settings(run: RunFolder, path: Path, overrides: Sequence[str]) -> Settings:
    """Return the settings of `run` with the data of the outside table or folder at `path`.

    It is read as the run's own data is, if that has the same format, except where the `overrides` differ.
    """
    given = apply_overrides({}, overrides).data
    keys = [f"data.{field.replace('_', '-')}" for field in READING]
    settings = stored_settings(
        run, [each for each in overrides if each.partition("=")[0].strip() not in keys]
    )
    annotation = find_task(settings.data.task).annotation
    if path.is_dir() and annotation not in ("class", "boxes") and not (path / "dataset.json").exists():
        raise InputError(f"{path} is a folder, which gives this task no targets. Name a table of its images.")
    kind = {"boxes": "voc", "mask": "decathlon"}.get(annotation, "folder") if path.is_dir() else "table"
    if annotation == "boxes" and not path.is_dir():
        kind = "coco"
    reading = {
        field: getattr(settings.data if settings.data.format == kind else given, field) for field in READING
    }
    if "label_column" in given.model_fields_set:
        reading["class_columns"] = ()
    reading |= {"images": "", "masks": "", "group_folder": 0}  # these describe the run's own folders
    reading |= {field: getattr(given, field) for field in given.model_fields_set & READING}
    if annotation != "class" and kind != "decathlon":  # which names its own
        reading["classes"] = run.manifest().classes
    # Every row is scored, whatever its split.
    return settings.changed("data", **reading, format=kind, path=str(path), keep_groups=True, split_column="")
