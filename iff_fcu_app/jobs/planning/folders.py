"""Finds the folder that the user has named, or creates a new run's."""

from pathlib import Path

from iff_fcu_app.core.config_io import typed_path
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.run_folder import RunFolder

DEFAULT_PARENT = Path("runs")


def run_folder(path: str | Path) -> RunFolder:
    """Return the run folder at a `path` that the user has typed. The folder need not exist."""
    return RunFolder(typed_path(path).absolute())


def is_site_folder(path: str | Path) -> bool:
    """Return whether the `path` that the user has typed is a real site's folder of a kit."""
    return (typed_path(path) / "node.toml").is_file()


def new_run_folder(conf: str | Path) -> RunFolder:
    """Create a run folder that is named after the preset or settings file `conf`, and return it.

    The folder is runs/NAME or, if that is taken, runs/NAME-2 and so on.
    """
    name = Path(conf).stem
    number = 1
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
