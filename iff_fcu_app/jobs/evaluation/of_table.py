"""Scores the models on an outside table or folder of images, on this machine."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core import events, tallies
from iff_fcu_app.core.config import CLASSIFICATION, DataSettings, Settings
from iff_fcu_app.core.errors import InputError, abridged, printable
from iff_fcu_app.core.events import Show, as_progress
from iff_fcu_app.core.resampled import resampled
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.subgroups import check_size, divisions
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.core.tasks.task import Task
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.data.assignment import check_files_are_found, column_of, read_dataset
from iff_fcu_app.data.cache import RECORD, record_of
from iff_fcu_app.data.data_warnings import of_pictures
from iff_fcu_app.data.dataset import Dataset
from iff_fcu_app.data.files import visible
from iff_fcu_app.data.fingerprints import is_among, picture_fingerprints
from iff_fcu_app.data.partition import group_numbers
from iff_fcu_app.data.readers.names import SPLIT_WORDS
from iff_fcu_app.jobs.evaluation.pool import Pool, models_to_score
from iff_fcu_app.jobs.inference import run_on_files
from iff_fcu_app.report.evaluation import Evaluation


def evaluate_table(run: RunFolder, settings: Settings, page: Path, show: Show) -> Evaluation:
    """Evaluate the current model of `run` on all the images that `settings.data` lists, and write the `page`.

    Raises:
        InputError: The table or an image cannot be read, or a label is none of the run's classes.
    """
    run.check_has_model()
    run.check_record()
    run.check_current_model()
    data = settings.data
    task = find_task(data.task, run.manifest().classes)
    dataset = _read(data, task.classes, data.label_map == run.manifest().settings.data.label_map, show)
    subgroups = {
        each.column: each.subgroups(column_of(dataset, data, each.column)) for each in divisions(settings)
    }
    check_size(sum(len(set(names)) for names in subgroups.values()), task)

    models = {name: checkpoint.model() for name, checkpoint in models_to_score(run).items()}
    answers, records = _answers(run, task, models, settings, dataset, show)
    groups = group_numbers(dataset, data)
    of_classes = answers if task.annotation == "class" else {}
    scales = {name: tallies.scale_of(tallies.moments(logits)) for name, logits in of_classes.items()}
    pool = Pool(run, settings)
    for number, site in enumerate(dataset.sites.names if dataset.sites else [""]):
        rows = np.flatnonzero(dataset.sites.codes == number) if dataset.sites else np.arange(len(groups))
        own = {column: [names[row] for row in rows.tolist()] for column, names in subgroups.items()}
        seed, by_model = [settings.seed, number], {}
        for name, each in answers.items():
            sums: Iterable[tuple[tuple[str, str], tallies.Sums]]
            if task.annotation == "class":
                sums = tallies.of_subgroups(
                    each[rows], dataset.labels.codes[rows], groups[rows], own, scales[name], seed
                )
            else:
                sums = resampled(task, each[rows], groups[rows], own, seed)
            by_model[name] = dict(sums)
        pool.add(site, by_model)

    found = [*dataset.warnings, *of_pictures(data, dataset.sources, records["traits"])]
    for warning in found:
        events.note(f"Warning: {warning}")
    warnings = [warning.text for warning in found]  # the page names no file
    warnings += filter(None, [dataset.caught_by_star])
    if dataset.has_unread_sites:
        warnings.append("Some rows have no valid site, so there are no figures by site.")
    if dataset.groups is None:
        warnings.append("No patients are given, so the intervals take each image for another patient.")
    pictures = picture_fingerprints(records, run.manifest().run_id)
    if count := is_among(pictures, run.pictures.read(run.timeline().assignments().pictures.values())).sum():
        warnings.append(
            f"{count:,} of these pictures are among the run's own. If it trained on them, the scores are too "
            "high."
        )
    return pool.write(page, Path(data.path), warnings)


def _answers(
    run: RunFolder, task: Task, models: dict[str, Weights], settings: Settings, dataset: Dataset, show: Show
) -> tuple[dict[str, Any], NDArray[Any]]:
    """Return each model's logits or else its stats, by image, and a record of each image like the cache's."""
    from scipy import sparse

    batches: dict[str, list[Any]] = {name: [] for name in models}
    records = []
    samples = dataset.samples(range(len(dataset.sources)))
    for images, by_model in run_on_files(run.spec(), models, settings, samples, show):
        records.append(np.array(list(map(record_of, images)), RECORD))
        targets = np.array([image.target for image in images])
        for name, (logits, predicted) in by_model.items():
            batches[name].append(
                task.stats_by_image([(predicted, targets)]) if dataset.annotations else logits
            )
    joined = {
        name: sparse.vstack(each, "csr") if dataset.annotations else np.concatenate(each)
        for name, each in batches.items()
    }
    return joined, np.concatenate(records)


def _has_folders_of_sites(data: DataSettings, classes: tuple[str, ...]) -> bool:
    """Return whether `data` is a folder in which the classes lie below folders that are no splits."""
    if data.format != "folder":
        return False
    known = {*classes, *data.label_map}
    tops = [each for each in visible(Path(data.path)) if each.is_dir()]
    if any(top.name in known or top.name.lower() in SPLIT_WORDS for top in tops):
        return False
    return any(each.name in known for top in tops for each in visible(top))


def _read(data: DataSettings, classes: tuple[str, ...], has_runs_map: bool, show: Show) -> Dataset:
    """Return the images in `data`, with the run's `classes`, and with their sites if it gives those.

    If it `has_runs_map` for its labels, that is not applied to labels that are the classes already.
    """
    progress, with_sites = as_progress(show), _has_folders_of_sites(data, classes)
    dataset = None
    # A class that is named by a number could as well be a grade that the map is meant for.
    if (
        data.task == CLASSIFICATION
        and data.label_map
        and has_runs_map
        and not any(name.lstrip("-").isdigit() for name in classes)
    ):
        unmapped = data.model_copy(update={"label_map": {}})
        with suppress(InputError):
            as_given = read_dataset(unmapped, with_sites, progress)
            if set(as_given.labels.names) <= set(classes):
                data, dataset = unmapped, as_given
    if dataset is None:
        dataset = read_dataset(data, with_sites, progress)
    if dataset.has_unread_sites:
        with suppress(InputError):
            dataset = read_dataset(data, True, progress)
    check_files_are_found(dataset, data)
    if unknown := [name for name in dataset.labels.names if name not in classes]:
        raise InputError(
            f"{data.path} has labels ({abridged(unknown)}) that are not among the model's classes "
            f"({abridged(classes)}). Rename them or leave them out, as in --set "
            f"'data.label-map={{OLD=NEW,OTHER=}}'."
        )
    if data.format == "decathlon" and dataset.labels.names != classes:
        raise InputError(f"{data.path} must number its labels as the model does: {abridged(classes)}.")
    for note in dataset.notes:
        events.note(printable(note))
    return dataset.with_classes(classes)
