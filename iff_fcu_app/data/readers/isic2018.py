"""Reads ISIC2018 task 3 (HAM10000), in the layout that the official archives unpack to."""

from pathlib import Path

import numpy as np
import pandas as pd

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.data.dataset import Dataset, NameColumn, Progress
from iff_fcu_app.data.files import data_path, left_out, walk
from iff_fcu_app.data.readers.annotations import unlabelled
from iff_fcu_app.data.readers.label_tables import marked_class, one_row_each, read_table, refuse_rows
from iff_fcu_app.data.readers.lookup import files_by_id
from iff_fcu_app.data.readers.names import site_column

CLASSES = ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC")
IMAGES = "ISIC2018_Task3_Training_Input"
TRUTH = "ISIC2018_Task3_Training_GroundTruth"
MASK = "_segmentation"  # after an image's name
METADATA = "HAM10000_metadata.csv"
# The tables that give each image's lesion, and their name for the image column.
LESION_TABLES = {
    METADATA: "image_id",
    "HAM10000_metadata.tab": "image_id",
    "HAM10000_metadata": "image_id",
    "ISIC2018_Task3_Training_LesionGroupings.csv": "image",
}


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """List the images with their diagnoses or their masks, and with their lesions if a table gives those.

    Args:
        settings: The data's settings, whose path names the folder of the unpacked archives.
        with_sites: Whether to read each image's site from the metadata.
        progress: Is not called.
    """
    truth_name = f"{TRUTH}/{TRUTH}.csv"
    root = data_path(settings, f"the folder that holds {IMAGES}/ and {truth_name}", IMAGES, truth_name)
    truth = _read_truth(root / truth_name)
    files, warnings = files_by_id(root / IMAGES, ".jpg")
    notes = left_out(sorted(files.keys() - set(truth["image"])), f"having no row in {TRUTH}.csv")

    metadata = _find_metadata(root)
    sites = None
    if with_sites:
        if metadata is None:
            raise InputError(f"sites.split = 'column' needs {METADATA}, which names the sites, in {root}.")
        names = _look_up(metadata, "dataset", truth["image"], "Use the official file, or generated sites.")
        sites = site_column(names, lambda row: f"{truth['image'].iloc[row]} in {metadata}")
    groups = None
    lesion_names = []
    if settings.keep_groups and metadata:
        lesions = _look_up(metadata, "lesion_id", truth["image"], "Add it, or set data.keep-groups=false.")
        codes, distinct = pd.factorize(pd.Series(lesions))
        groups = np.asarray(codes, dtype=np.int64)
        lesion_names = distinct.str.casefold().tolist()
    elif settings.keep_groups:
        notes.append(f"{root} has no {METADATA}, which tells the images of one lesion.")
    labels, masks = NameColumn(CLASSES, truth["label"].to_numpy(np.int64)), []
    if find_task(settings.task).annotation == "mask":
        labels, masks = (
            unlabelled(settings.classes or ["lesion"], len(truth)),
            _masks(settings, truth["image"]),
        )
    return Dataset(
        # A missing file is its own site's fault to report, so that a removed site's images may be deleted.
        sources=[files.get(image) or root / IMAGES / f"{image}.jpg" for image in truth["image"]],
        labels=labels,
        annotations=masks,
        groups=groups,
        group_names=lesion_names,
        sites=sites,
        lines=truth.index.to_numpy(),
        notes=tuple(notes),
        warnings=warnings,
    )


def column_of(settings: DataSettings, dataset: Dataset, header: str) -> list[str]:
    """Return what the metadata's column `header` says of each image in `dataset`."""
    metadata = _find_metadata(Path(settings.path))
    if metadata is None:
        raise InputError(f"Subgroups need {METADATA}, in {settings.path}.")
    table = read_table(metadata, {"image": LESION_TABLES[metadata.name], "value": header})
    values = dict(zip(table["image"], table["value"], strict=True))
    return [values.get(Path(str(source)).stem, "") for source in dataset.sources]


def _masks(settings: DataSettings, images: pd.Series) -> list[Path]:
    """Return the mask of each of the `images`. It lies at any depth in `data.masks`, or else is missing."""
    folder = Path(settings.masks)
    if not (settings.masks and folder.is_dir()):
        raise InputError(
            f"Set data.masks to the folder that holds the masks, such as {images.iloc[0]}{MASK}.png."
        )
    files: dict[str, Path] = {}
    for file in walk(folder)[0]:
        if (other := files.setdefault(file.stem.removesuffix(MASK), file)) != file:
            raise InputError(
                f"{other} and {file} could both be one image's mask. Name a narrower data.masks."
            )
    if files.keys().isdisjoint(images):
        raise InputError(
            f"data.masks: {folder} holds no mask such as {images.iloc[0]}{MASK}.png. Name another."
        )
    return [files.get(image) or folder / f"{image}{MASK}.png" for image in images]


def _find_metadata(root: Path) -> Path | None:
    """Return the first of the tables of lesions that `root` holds."""
    for name in LESION_TABLES:
        if (root / name).is_file():
            return root / name
    return None


def _read_truth(path: Path) -> pd.DataFrame:
    """Return the checked table of diagnoses, with one row per image, sorted by image."""
    truth = read_table(path, {name: name for name in ("image", *CLASSES)}, remedy="Use the official file.")
    refuse_rows(truth[truth["image"] == ""], path, "name no image")
    truth["label"] = marked_class(truth, CLASSES, path)
    refuse_rows(truth[truth["label"] < 0], path, "mark no class with 1")
    truth = truth[["image", "label"]]
    return one_row_each(truth, "image", path).sort_values("image")


def _look_up(path: Path, column: str, images: pd.Series, remedy: str) -> list[str]:
    """Return the value that the table at `path` has in `column` for each of `images`. None may be empty."""
    table = read_table(path, {"image": LESION_TABLES[path.name], "value": column}, remedy=remedy)
    values = one_row_each(table, "image", path).set_index("image")["value"].reindex(images, fill_value="")
    if unlisted := list(values.index[values == ""]):
        raise InputError(f"{path} gives no {column} for {abridged(unlisted)}. {remedy}")
    return list(values)
