"""Prepares the data as a job would, and describes it without training."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from iff_fcu_app.core.arrays import Flags, Pixels
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, printable
from iff_fcu_app.core.events import Event, as_progress
from iff_fcu_app.core.store.files import size_of, write_bytes
from iff_fcu_app.core.tasks.task import Task
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.cache import RECORD, cache_folder
from iff_fcu_app.data.dataset import SPLITS
from iff_fcu_app.data.duplicates import Rows
from iff_fcu_app.data.preparation import Preparation, prepare
from iff_fcu_app.data.sites import Split
from iff_fcu_app.report import overlays
from iff_fcu_app.report.contact_sheet import IN_A_CELL, MOST_CLASSES, MOST_SITES, contact_sheet
from iff_fcu_app.report.inspection import ImagePlace, Inspection, SiteContents, UnreadableImage


def inspect_data(settings: Settings, sheet: Path, show: Callable[[Event], None]) -> Inspection:
    """Decode the data of `settings` into the cache and describe it, with the progress going to `show`.

    The contact sheet is written to the file `sheet`.

    If a job would refuse the decoded data, as for an unreadable image, the result gives the reason in its
    `refusal`, and nothing is raised.
    """
    assignment = Assignment(settings.data, settings.sites, None, as_progress(show))
    preparation = prepare(assignment, as_progress(show))
    dataset = assignment.dataset
    records = preparation.sites.records
    groups = dataset.groups if settings.data.keep_groups else None
    try:
        preparation.usable()
        refusal = None
    except InputError as error:
        # The error's list of files is left out, since the inspection has lists of its own.
        headline = str(error).partition(":\n")[0]
        refusal = headline.removesuffix(".") + "."

    def path(row: int) -> str:
        return printable(str(dataset.sources[row]))

    def places(copies: Rows) -> list[ImagePlace]:
        return [
            ImagePlace(path=path(row), site=site, split=SPLITS[assignment.split_of[row]])
            for site, row in copies
        ]

    sites = []
    for name, record in records.items():
        class_sizes = np.sum(list(record.by_class.values()), 0).tolist()
        split_sizes = {split: sum(counts) for split, counts in record.counts.items()}
        sites.append(
            SiteContents(
                name=name,
                classes=dict(zip(assignment.classes, class_sizes, strict=True)),
                splits={
                    split: dict(zip(assignment.classes, counts, strict=True))
                    for split, counts in record.by_class.items()
                },
                groups=None if groups is None else len(np.unique(groups[preparation.rows[name]])),
                **split_sizes,
            )
        )
    images = sum(record.size for record in records.values())
    public = len(set(assignment.public.tolist()) - preparation.unreadable.keys())
    in_entries = sum(size_of(cache_folder() / entry) for entry in set(preparation.sites.entries.values()))
    return Inspection(
        images=images,
        public=public,
        classes=list(assignment.classes),
        sites=sites,
        copies_across_sites=[places(copies) for copies in preparation.copies.across_sites],
        copies_across_splits=[places(copies) for copies in preparation.copies.across_splits],
        unreadable=[
            UnreadableImage(
                path=path(row),
                line=None if dataset.lines is None else int(dataset.lines[row]),
                reason=printable(reason),
            )
            for row, reason in sorted(preparation.unreadable.items())
        ],
        repaired=preparation.repaired,
        notes=[printable(note) for note in assignment.notes() + preparation.notes()],
        warnings=[str(warning) for warning in preparation.warnings()],
        contact_sheet=_write_contact_sheet(preparation, sheet),
        refusal=refusal,
        cache=cache_folder(),
        cache_bytes=in_entries + public * (math.prod(settings.data.shape) + RECORD.itemsize),
    )


def _write_contact_sheet(preparation: Preparation, path: Path) -> Path | None:
    """Write the contact sheet of the largest sites and classes to `path`, unless no image is readable."""
    prepared, task, all_classes = (
        preparation.sites,
        preparation.assignment.task,
        preparation.assignment.classes,
    )
    sizes = {name: np.sum(list(record.by_class.values()), 0) for name, record in prepared.records.items()}
    largest = sorted((name for name in sizes if sizes[name].any()), key=lambda name: -sizes[name].sum())
    if not largest:
        return None
    labels = np.sort(np.argsort(-np.sum(list(sizes.values()), 0), kind="stable")[:MOST_CLASSES])
    cells: dict[str, dict[str, list[Pixels]]] = {}
    for name in filter(largest[:MOST_SITES].__contains__, sizes):
        splits = prepared.open(name).splits.values()
        has_class = [_classes_in(task, split) for split in splits]
        cells[name] = {}
        for label in labels:
            places = [
                (split, row)
                for split, has in zip(splits, has_class, strict=True)
                for row in np.flatnonzero(has[:, label]).tolist()
            ]
            spread = np.unique(np.linspace(0, len(places) - 1, min(IN_A_CELL, len(places))).astype(int))
            cells[name][all_classes[label]] = [_picture(task, *places[each]) for each in spread]
    data = preparation.assignment.data
    size = "{} by {} by {} voxels".format(*data.volume_size) if data.volume_size else f"{data.image_size} px"
    title = f"As the model sees them, at {size}."
    if len(cells) < len(largest) or len(labels) < len(all_classes):
        title += " Only the largest sites and classes are shown."
    write_bytes(path, contact_sheet(cells, [all_classes[label] for label in labels], title))
    return path


def _classes_in(task: Task, split: Split) -> Flags:
    """Return which classes each image of `split` has. Only a few targets are in memory at a time."""
    batches = (task.classes_in(split.targets[start : start + 16]) for start in range(0, len(split), 16))
    return np.concatenate([np.empty((0, len(task.classes)), bool), *batches])


def _picture(task: Task, split: Split, row: int) -> Pixels:
    """Return the image at `row` of `split`, or a slice of that volume, with any mask or boxes drawn on it."""
    pixels, target = split.images[row], split.targets[row]
    mask = target if task.annotation == "mask" else None
    picture, mask = overlays.slice_of(pixels, mask) if pixels.ndim == 4 else (Image.fromarray(pixels), mask)
    if task.annotation == "boxes":
        picture = overlays.with_boxes(picture, target)
    elif mask is not None:
        picture = overlays.with_mask(picture, mask)
    return np.asarray(picture)
