"""Reads boxes in the layout of Pascal VOC: JPEGImages, Annotations and, perhaps, ImageSets/Main."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from iff_fcu_app.core.config import MAX_IMAGES, DataSettings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.data.dataset import TEST, TRAIN, VALIDATION, Boxes, Dataset, Progress
from iff_fcu_app.data.files import data_path, left_out, visible
from iff_fcu_app.data.readers.annotations import usable_boxes, with_classes
from iff_fcu_app.data.readers.lookup import files_by_id

IMAGES, ANNOTATIONS, LISTS = "JPEGImages", "Annotations", "ImageSets/Main"
EDGES = ("xmin", "ymin", "xmax", "ymax")
MAX_FILE_BYTES = 2**22


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """List the images that have an XML file, with their boxes, and with their splits if lists give those.

    Args:
        settings: The data's settings, whose path names the folder.
        with_sites: Is ignored, since the layout names no sites.
        progress: Is not called.
    """
    root = data_path(settings, f"the folder that holds {IMAGES}/ and {ANNOTATIONS}/", IMAGES, ANNOTATIONS)
    files = {file.stem: file for file in visible(root / ANNOTATIONS) if file.suffix.lower() == ".xml"}
    images, doubled = files_by_id(root / IMAGES, ".jpg")
    notes = left_out(sorted(images.keys() - files.keys()), f"having no file in {ANNOTATIONS}")
    splits = _listed_splits(root / LISTS)
    if splits:
        notes += left_out(sorted(files.keys() - splits.keys()), f"being in no list of {LISTS}")
    names = sorted(name for name in files if name in splits or not splits)
    if not 0 < len(names) <= MAX_IMAGES:
        raise InputError(
            f"{root / ANNOTATIONS} has {len(names):,} XML files to use. It needs from 1 to {MAX_IMAGES:,}."
        )

    places = [files[name] for name in names]
    boxes, warnings = usable_boxes(list(map(_boxes_in, places)), places, settings)
    labels, annotations = with_classes(boxes, settings, lambda row: str(places[row]))
    return Dataset(
        sources=[images.get(name) or root / IMAGES / f"{name}.jpg" for name in names],
        labels=labels,
        annotations=annotations,
        splits=np.array([splits[name] for name in names]) if splits else None,
        notes=tuple(notes),
        warnings=doubled + warnings,
    )


def _boxes_in(file: Path) -> Boxes:
    """Return the objects in the XML `file`. An object's parts are no objects."""
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{file} is over 4 MiB, the limit for one image's boxes. Check that it is Pascal VOC."
            )
        root = ElementTree.parse(file).getroot()
        if root.tag != "annotation":
            raise ValueError
        boxes = []
        for item in root.findall("object"):
            left, top, right, bottom = (float(item.findtext(f"bndbox/{edge}", "")) for edge in EDGES)
            # VOC counts pixels from 1, and includes both ends. Equal ends come from a stray click.
            boxes.append(
                (
                    item.findtext("name", "").strip(),
                    left - (left < right),
                    top - (top < bottom),
                    right,
                    bottom,
                )
            )
        width, height = (int(float(root.findtext(f"size/{side}") or 0)) for side in ("width", "height"))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except (ElementTree.ParseError, ValueError, OverflowError, LookupError):
        raise InputError(
            f"{file} is not Pascal VOC, in which each object's bndbox has the numbers {', '.join(EDGES)}. "
            "Correct it."
        ) from None
    return Boxes(tuple(boxes), (width, height) if width and height else None)


def _listed_splits(folder: Path) -> dict[str, int]:
    """Return each image's split by the lists in `folder`, or nothing if none lists training images."""
    lists = {"train": TRAIN, "val": VALIDATION, "test": TEST}
    if not (folder / "train.txt").is_file():
        lists = {"trainval": TRAIN, "test": TEST} if (folder / "trainval.txt").is_file() else {}
    splits: dict[str, int] = {}
    for name, split in lists.items():
        if (file := folder / f"{name}.txt").is_file():
            try:
                listed = {line.strip() for line in file.read_text(encoding="utf-8-sig").splitlines()} - {""}
            except (OSError, UnicodeDecodeError):
                raise InputError(f"{file} cannot be read as text. Save it as UTF-8.") from None
            if twice := sorted(listed & splits.keys()):
                raise InputError(
                    f"{file} lists images that another split has too: {abridged(twice)}. Keep each in one."
                )
            splits |= dict.fromkeys(listed, split)
    return splits
