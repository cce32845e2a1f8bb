"""Reads boxes from a COCO file. Its images may also name their `site`, `group` and `split`."""

import os
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from iff_fcu_app.core.config import MAX_IMAGES, DataSettings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.data.dataset import Boxes, Dataset, Progress
from iff_fcu_app.data.files import data_path
from iff_fcu_app.data.readers.annotations import usable_boxes, with_classes
from iff_fcu_app.data.readers.json_files import read_json
from iff_fcu_app.data.readers.names import SPLIT_WORDS, group_column, site_column


class _Entry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)


class _Image(_Entry):
    id: str
    file_name: str = Field(min_length=1)
    width: int = 0
    height: int = 0
    site: str | None = None
    group: str | None = None
    split: str | None = None


class _Object(_Entry):
    image_id: str
    category_id: str
    bbox: tuple[float, float, float, float]
    iscrowd: bool = False


class _Category(_Entry):
    id: str
    name: str


class _File(_Entry):
    images: list[_Image] = Field(min_length=1, max_length=MAX_IMAGES)
    annotations: list[_Object]
    categories: list[_Category]


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """List the file's images with their boxes. They lie in `data.images`, or else beside the file.

    Args:
        settings: The data's settings, whose path names the file.
        with_sites: Whether to read each image's site.
        progress: Is not called.
    """
    path = data_path(settings, "a COCO file, such as instances.json")
    file = read_json(path, _File, "COCO")
    images = sorted(file.images, key=lambda image: image.file_name)
    places = [f"{path}: {image.file_name}" for image in images]
    by_image = _boxes_by_image(file, path)
    drawn = [
        Boxes(
            tuple(by_image[image.id]), (image.width, image.height) if image.width and image.height else None
        )
        for image in images
    ]
    boxes, warnings = usable_boxes(drawn, places, settings)
    labels, annotations = with_classes(boxes, settings, places.__getitem__)

    splits = [SPLIT_WORDS.get((image.split or "").lower()) for image in images]
    if settings.split_column and any(image.split for image in images) and None in splits:
        raise InputError(
            f"{places[splits.index(None)]} has no split of train, validation or test. Give it one."
        )
    groups, group_names = group_column([(image.group or "").casefold() for image in images])
    crowds = sum(each.iscrowd for each in file.annotations)
    names = [image.file_name.replace("\\", "/") for image in images]
    has_sites = any(image.site for image in images)
    return Dataset(
        sources=[Path(os.path.normpath(Path(settings.images or path.parent) / name)) for name in names],
        labels=labels,
        annotations=annotations,
        groups=groups if any(group_names) else None,
        group_names=group_names,
        sites=site_column([image.site or "" for image in images], places.__getitem__)
        if with_sites and has_sites
        else None,
        splits=np.array(splits) if settings.split_column and None not in splits else None,
        listed_as=names,
        has_unread_sites=has_sites and not with_sites,
        notes=(f"Boxes of crowds, which are left out: {crowds:,}.",) if crowds else (),
        warnings=warnings,
    )


def _boxes_by_image(file: _File, path: Path) -> dict[str, list[tuple[str, float, float, float, float]]]:
    """Return the boxes in `file` by their image's id. An error names `path`."""
    classes = {category.id: category.name for category in file.categories}
    boxes: dict[str, list[tuple[str, float, float, float, float]]] = {image.id: [] for image in file.images}
    if len(boxes) < len(file.images) or len(classes) < len(file.categories):
        raise InputError(f"{path} gives two images, or two categories, the same id. Number them anew.")
    strays = [
        number
        for number, each in enumerate(file.annotations)
        if each.image_id not in boxes or each.category_id not in classes
    ]
    if strays:
        raise InputError(
            f"{path}: these annotations, counted from 0, name an image or a category that is not listed: "
            f"{abridged(strays)}. Correct or delete them."
        )
    for each in file.annotations:
        left, top, width, height = each.bbox
        if not each.iscrowd:
            boxes[each.image_id].append((classes[each.category_id], left, top, left + width, top + height))
    return boxes
