"""What the readers of findings, masks and boxes share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.dataset import Annotation, Boxes, DataWarning, NameColumn, names_in
from iff_fcu_app.data.readers.names import Where, class_column
from iff_fcu_app.data.readers.value_maps import mapped

NO_FINDING = ("no finding", "no findings", "none", "normal")
FOREGROUND = "foreground"  # the one class of masks, unless the settings or the format name others


def findings_in(cells: Iterable[str], names: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Return the findings in each of the `cells`, after the map `names` has renamed or dropped each."""
    words = {
        cell: [word.strip() for word in re.split("[|;]", cell) if word.strip()] or [""] for cell in set(cells)
    }
    own = {word for each in words.values() for word in each if word.casefold() not in NO_FINDING}
    new_names = mapped(own, names)
    found = {}
    for cell, each in words.items():
        renamed = {new_names.get(word) or "" for word in each}
        found[cell] = tuple(sorted(name for name in renamed if name and name.casefold() not in NO_FINDING))
    return found


def with_classes(
    annotations: Sequence[Annotation], settings: DataSettings, where: Where
) -> tuple[NameColumn, list[Annotation]]:
    """Return the classes that the `annotations` name, as a dataset's labels, and those with tidied names.

    Args:
        annotations: Each image's findings or boxes.
        settings: The data's settings, whose classes stand in if no annotation names any.
        where: Says where an image's annotation came from, for a message.
    """
    first_rows: dict[str, int] = {}
    for row, annotation in enumerate(annotations):
        for name in names_in(annotation):
            first_rows.setdefault(name, row)
    typed = list(first_rows)
    if not typed:
        if not settings.classes:
            raise InputError(f"No image in {settings.path} has any class. Check it, or list data.classes.")
        return unlabelled(settings.classes, len(annotations)), list(annotations)
    column = class_column(typed, lambda position: where(first_rows[typed[position]]))
    tidy = {name: column.names[code] for name, code in zip(typed, column.codes, strict=True)}

    def tidied(annotation: Annotation) -> Annotation:
        if isinstance(annotation, Boxes):
            return replace(annotation, boxes=tuple((tidy[box[0]], *box[1:]) for box in annotation.boxes))
        return tuple(tidy[name] for name in names_in(annotation))

    return unlabelled(column.names, len(annotations)), list(map(tidied, annotations))


def unlabelled(classes: Sequence[str], count: int) -> NameColumn:
    """Return the labels of so many annotated images with these `classes`. Their strata are set later."""
    return NameColumn(tuple(classes), np.zeros(count, np.int64))


def usable_boxes(
    images: Sequence[Boxes], places: Sequence[Path | str], settings: DataSettings
) -> tuple[list[Annotation], tuple[DataWarning, ...]]:
    """Return the boxes of `images` after `data.label-map`, and a warning if some had no size.

    Raises:
        InputError: A box has no class or no valid edges. The error names its entry in `places`.
    """
    names = mapped((name for image in images for name in names_in(image)), settings.label_map)
    usable: list[Annotation] = []
    empty = []
    for image, place in zip(images, places, strict=True):
        boxes = []
        for name, left, top, right, bottom in image.boxes:
            if not (name and left <= right and top <= bottom and np.isfinite(left + top + right + bottom)):
                raise InputError(
                    f"{place} has a box with no class, or with edges in the wrong order. Correct it."
                )
            if left == right or top == bottom:
                empty.append(place)
            elif new_name := names[name]:
                boxes.append((new_name, left, top, right, bottom))
        usable.append(replace(image, boxes=tuple(boxes)))
    text = f"Boxes that have no width or no height, and are left out: {len(empty):,}. Correct or delete them."
    return usable, (DataWarning(text, empty),) if empty else ()
