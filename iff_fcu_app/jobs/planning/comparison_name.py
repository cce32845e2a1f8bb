"""Names a comparison's files, so that it never overwrites those of another comparison."""

import json
from collections.abc import Sequence
from itertools import count

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.seeds import short_hash
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.trial import Trial
from iff_fcu_app.jobs.planning.queries import fingerprint

MAX_LENGTH = 150
SUFFIXES = ("csv", "md", "tex", "json")


def comparison_key(run: RunFolder, trials: Sequence[Trial]) -> str:
    """Return what tells the comparison of these `trials` in `run` from any other.

    It stays the same if only a method's code, the metrics or the audit's settings change.
    """
    described = []
    for trial in trials:
        selection = fingerprint(trial.removal.query) if trial.removal.query else None
        start = str(trial.before.folder.relative_to(run.path))
        described.append([registry.deciding_settings(trial.settings), trial.settings.seed, selection, start])
    return short_hash(described)


def comparison_name(run: RunFolder, settings: Settings, trials: Sequence[Trial], sweep: bool) -> str:
    """Return the name in `compare.name`, or else the first default name that no other comparison has.

    Args:
        run: The run folder.
        settings: The job's settings.
        trials: The comparison's trials.
        sweep: Whether the job is `sweep`, and not `compare`.

    Raises:
        InputError: Another comparison has the name in the settings.
    """
    key = comparison_key(run, trials)
    if name := settings.compare.name:
        if not _is_free(run, name, key):
            raise InputError(
                f"Another comparison is called '{name}'. Choose another --name, or delete "
                f"{run.tables / name}.csv, .md, .tex and .json."
            )
        return name
    varied = dict.fromkeys(key.partition(".")[2] for trial in trials for key in trial.variant.varied)
    name = "-".join(["sweep", *varied])[:MAX_LENGTH] if sweep else "compare"
    numbered = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(each for each in numbered if _is_free(run, each, key))


def _is_free(run: RunFolder, name: str, key: str) -> bool:
    """Return whether no file of `run` has that `name`, or whether they are the comparison `key`'s own."""
    try:
        return bool(json.loads((run.tables / f"{name}.json").read_bytes())["key"] == key)
    except (OSError, ValueError, KeyError, TypeError):
        return not any((run.tables / f"{name}.{suffix}").exists() for suffix in SUFFIXES)
