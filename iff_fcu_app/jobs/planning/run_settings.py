"""The settings of a command that works on an existing run folder."""

from collections.abc import Iterable, Sequence
from typing import Any

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import MAX_RETRAINS, Settings, short_name
from iff_fcu_app.core.config_io import apply_overrides
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.store.request import Request
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.planning.forget_set import who_leaves


def stored_settings(run: RunFolder, overrides: Iterable[str]) -> Settings:
    """A run's own settings, with overrides that leave the past alone."""
    return _carried_over(run, run.manifest().settings, overrides)


def request_settings(run: RunFolder, overrides: Sequence[str]) -> Settings:
    """The same, but a request keeps its own until it names another method: `fcu` must not turn `iff-fcu`."""
    settings = stored_settings(run, overrides)
    leaving = who_leaves(settings, run)[0].leaving
    attempts = [request for request in run.requests() if request.leaving == leaving]
    if attempts := [request for request in attempts if request.open or request.record.served] or attempts:
        again = _carried_over(run, attempts[-1].record.settings.with_leaving(settings.leaving), overrides)
        kept = (
            {"unlearn", "recover", "options"}
            if short_name(again.unlearn.method) != short_name(attempts[-1].record.settings.unlearn.method)
            else set()
        )
        return again.model_copy(update={section: getattr(settings, section) for section in kept})
    return settings


def audit_settings(run: RunFolder, overrides: Sequence[str]) -> Settings:
    """The latest request's. By default, an audit uses every retrain, and the last one's further rounds."""
    record = latest_request(run).record
    retrains = max(record.settings.audit.retrains, len(run.retrains(record.remaining).finished()))
    retrains = max(retrains, record.audit.retrains if record.audit else 0)  # as before further training
    rounds = record.audit.rounds if record.audit else record.settings.audit.rounds
    settings = _carried_over(
        run, record.settings, [f"audit.retrains={retrains}", f"audit.rounds={rounds}", *overrides]
    )
    if changed := describe_changes(
        registry.deciding_settings(record.settings), registry.deciding_settings(settings)
    ):
        raise InputError(
            f"The request was served with {changed}. An audit cannot change that: drop the override."
        )
    return settings


def comparison_settings(run: RunFolder, overrides: Sequence[str]) -> Settings:
    """By default, it uses every retrain that all its sites have, and at least one for each seed."""
    settings = stored_settings(run, overrides)
    chosen, remaining = settings.compare, run.timeline().remaining()
    sites = chosen.sites or settings.leaving
    others = ({name: digest for name, digest in remaining.items() if name != site} for site in sites)
    shared = min((len(run.retrains(each).finished()) for each in others), default=0)
    retrains = min(
        MAX_RETRAINS, max(run.manifest().settings.audit.retrains, shared, len(set(chosen.seeds)), 1)
    )
    return stored_settings(run, [f"audit.retrains={retrains}", *overrides]).changed(
        "compare", sites=tuple(sites)
    )


def latest_request(run: RunFolder) -> Request:
    run.manifest()  # raises if this is no run folder
    if not (latest := run.latest()):
        raise InputError(f"No site has been removed from {run.path}. Run `iff-fcu unlearn` first.")
    return latest


def _carried_over(run: RunFolder, earlier: Settings, overrides: Iterable[str]) -> Settings:
    table = earlier.table()
    # These describe the machine, and the folder may have moved to another.
    for key in ("device", "workers", "ray-address", "site-cpus", "site-gpus"):
        del table["compute"][key]
    # These are said of one job, and never pass to the next.
    del table["unlearn"]["reference"], table["unlearn"]["insist"], table["compute"]["quorum"]
    settings = apply_overrides(table, overrides)
    if changed := describe_changes(earlier.of_training(), settings.of_training()):
        raise InputError(f"{run.path} was trained with {changed}. That cannot change: drop the override.")
    return settings


def describe_changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return abridged([f"{key} = {before.get(key)!r} (not {after.get(key)!r})" for key in keys], 6)
