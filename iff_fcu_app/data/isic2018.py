"""ISIC2018 task 3 (HAM10000), in the layout that the official archives unpack to."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iff_fcu_app.config import DataSettings
from iff_fcu_app.data.dataset import Dataset
from iff_fcu_app.data.images import is_image_file
from iff_fcu_app.data.tables import one_row_each, read_table, refuse_rows
from iff_fcu_app.errors import InputError, abridged

CLASSES = ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC")
IMAGES = "ISIC2018_Task3_Training_Input"
TRUTH = "ISIC2018_Task3_Training_GroundTruth"
# The tables that give each image's lesion, and their name for the image column.
LESION_TABLES = {
    "HAM10000_metadata.csv": "image_id",
    "HAM10000_metadata.tab": "image_id",
    "HAM10000_metadata": "image_id",
    "ISIC2018_Task3_Training_LesionGroupings.csv": "image",
}


def read(settings: DataSettings) -> Dataset:
    root = Path(settings.path)
    truth_file = root / TRUTH / f"{TRUTH}.csv"
    remedy = f"Use --set data.path=FOLDER, where FOLDER holds {IMAGES}/ and {TRUTH}/{TRUTH}.csv."
    if not settings.path:
        raise InputError(f"The isic2018 format needs data.path. {remedy}")
    for needed in (root, root / IMAGES, truth_file):
        if not needed.exists():
            raise InputError(f"data.path: {needed} does not exist. {remedy}")

    truth = _read_truth(truth_file)
    files = {file.stem: file for file in sorted((root / IMAGES).iterdir()) if is_image_file(file)}
    notes = []
    if unlabelled := sorted(files.keys() - set(truth["image"])):
        notes.append(f"Left out, having no row in {truth_file.name}: {abridged(unlabelled)}.")
    groups = _read_lesions(root, truth["image"]) if settings.keep_groups else None
    if settings.keep_groups and groups is None:
        notes.append(
            f"No HAM10000_metadata.csv in {root}, so the split is by image: "
            "one lesion can be at two sites, or in training and test."
        )
    return Dataset(
        # A missing file is its own site's fault to report, so that a removed site's images may be deleted.
        sources=[files.get(image) or root / IMAGES / f"{image}.jpg" for image in truth["image"]],
        labels=truth[list(CLASSES)].to_numpy().argmax(axis=1),
        groups=groups,
        classes=CLASSES,
        notes=tuple(notes),
    )


def _read_truth(path: Path) -> pd.DataFrame:
    truth = read_table(path, ["image", *CLASSES])
    if truth.empty:
        raise InputError(f"{path} has no rows below its header. Use the official ground-truth file.")
    refuse_rows(truth[truth["image"] == ""], path, "name no image")
    for name in CLASSES:
        # Only 0 and 1 are valid, so a comma can be nothing but a decimal one.
        truth[name] = pd.to_numeric(truth[name].str.replace(",", "."), errors="coerce")
    marks = truth[list(CLASSES)]
    one_hot = marks.isin([0, 1]).all(axis=1) & (marks.sum(axis=1) == 1)
    refuse_rows(truth[~one_hot], path, "do not mark one class with 1 and the rest with 0")
    return one_row_each(truth, "image", path).sort_values("image")


def _read_lesions(root: Path, images: pd.Series) -> NDArray[np.int64] | None:
    for name, column in LESION_TABLES.items():
        if (path := root / name).is_file():
            table = one_row_each(read_table(path, [column, "lesion_id"]), column, path)
            lesions = table.set_index(column)["lesion_id"].reindex(images, fill_value="")
            if unlisted := list(lesions.index[lesions == ""]):
                raise InputError(
                    f"{path} gives no lesion_id for {abridged(unlisted)}. "
                    "Add them, or split by image with --set data.keep-groups=false."
                )
            return np.asarray(pd.factorize(lesions)[0], dtype=np.int64)
    return None
