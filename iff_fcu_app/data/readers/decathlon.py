"""Reads the layout of the Medical Segmentation Decathlon, whose dataset.json lists volumes and masks."""

import os
from pathlib import Path

from pydantic import BaseModel, Field

from iff_fcu_app.core.config import MAX_IMAGES, DataSettings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.data.dataset import Dataset, Progress
from iff_fcu_app.data.files import data_path
from iff_fcu_app.data.readers.annotations import unlabelled
from iff_fcu_app.data.readers.json_files import read_json
from iff_fcu_app.data.readers.names import class_column

DESCRIPTION = "dataset.json"


class _Case(BaseModel):
    image: str
    label: str


class _File(BaseModel):
    labels: dict[int, str] = Field(min_length=2, max_length=256)
    training: list[_Case] = Field(min_length=1, max_length=MAX_IMAGES)


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """List the training cases with their masks. The test cases have none, and are left out.

    Args:
        settings: The data's settings, whose path names the task's folder.
        with_sites: Is ignored, since the layout names no sites.
        progress: Is not called.
    """
    root = data_path(settings, f"the folder that holds {DESCRIPTION}", DESCRIPTION)
    file = read_json(root / DESCRIPTION, _File, "the Decathlon")
    values = sorted(file.labels.keys() - {0})
    column = class_column([file.labels[value] for value in values], lambda _: str(root / DESCRIPTION))
    classes = tuple(column.names[code] for code in column.codes)
    expected = list(settings.mask_values) or list(range(1, len(classes) + 1))
    if values != expected or settings.classes not in ((), classes) or len(set(classes)) < len(classes):
        raise InputError(
            f"{root / DESCRIPTION} has the labels {abridged(classes)}, with the values {abridged(values)}. "
            "They must differ, count from 1 or be those of data.mask-values, and match any data.classes in "
            "their order."
        )
    cases = sorted({(case.image, case.label) for case in file.training})

    def path(name: str) -> Path:
        return Path(os.path.normpath(root / name.replace("\\", "/")))

    return Dataset(
        sources=[path(image) for image, _ in cases],
        labels=unlabelled(classes, len(cases)),
        annotations=[path(label) for _, label in cases],
    )
