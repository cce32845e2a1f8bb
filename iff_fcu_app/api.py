"""The commands as Python functions. With the commands and settings, this is the public interface.

`conf` is a preset's name or a TOML file. `overrides` is a list such as ["train.rounds=3"]. Bad input raises
InputError, and a job that fails raises JobError. Progress goes to stderr.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from iff_fcu_app import jobs, prediction
from iff_fcu_app.config_io import load_settings
from iff_fcu_app.errors import IffFcuError, InputError, JobError
from iff_fcu_app.inspection import inspect_data
from iff_fcu_app.launcher import launch
from iff_fcu_app.prediction import Prediction
from iff_fcu_app.report.inspection import Inspection
from iff_fcu_app.report.progress import display
from iff_fcu_app.report.summary import Row, Summary, summarise

__all__ = [
    "IffFcuError",
    "InputError",
    "Inspection",
    "JobError",
    "Prediction",
    "Row",
    "Summary",
    "inspect",
    "predict",
    "run",
    "status",
    "train",
    "unlearn",
]


def run(
    conf: str | Path = jobs.DEFAULT_PRESET,
    *,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Train, unlearn one site, recover, and compare with retraining. Resumes `out` if it was interrupted."""
    folder = None if out is None else jobs.run_folder(out)
    return summarise(launch("run", load_settings(conf, overrides), folder, conf, progress))


def inspect(
    conf: str | Path = jobs.DEFAULT_PRESET, *, overrides: Sequence[str] = (), progress: bool = True
) -> Inspection:
    """Decode the data into the cache, and describe it. Unreadable images are in the result, not raised."""
    with display(progress) as screen:
        return inspect_data(load_settings(conf, overrides), screen.show)


def train(
    conf: str | Path = jobs.DEFAULT_PRESET,
    *,
    out: str | Path,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Train by FedAvg on all sites. Resumes `out` if it was interrupted, and leaves it alone if finished."""
    return summarise(launch("train", load_settings(conf, overrides), jobs.run_folder(out), conf, progress))


def unlearn(
    run: str | Path,
    *,
    site: str,
    method: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Remove a site's influence from the run's current model. `method` defaults to the run's own."""
    folder = jobs.run_folder(run)
    named = {"unlearn.site": site} | ({} if method is None else {"unlearn.method": method})
    changes = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in named.items()]
    settings = jobs.request_settings(folder, [*changes, *overrides])
    for key, value in named.items():
        if (other := settings.flat()[key]) != value:
            raise InputError(f"The override {key}={other} contradicts '{value}'. Drop the override.")
    return summarise(launch("unlearn", settings, folder, run, progress), site)


def predict(
    run: str | Path,
    paths: str | Path | Iterable[str | Path],
    *,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> list[Prediction]:
    """Classify image files, and the images in folders, with the run's current model."""
    folder = jobs.run_folder(run)
    settings = jobs.stored_settings(folder, overrides)
    with display(progress) as screen:
        files = prediction.find_images([paths] if isinstance(paths, str | Path) else paths, screen.show)
        return prediction.classify(folder, settings, files, screen.show)


def status(run: str | Path, *, overrides: Sequence[str] = ()) -> Summary:
    """What has happened in a run folder, with the scores of the latest request."""
    folder = jobs.run_folder(run)
    jobs.stored_settings(folder, overrides)
    return summarise(folder)
