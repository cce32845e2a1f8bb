"""Finds what would silently spoil a study, in the pictures, the labels and the patients of a new run."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.config import DataSettings, OwnSite
from iff_fcu_app.core.errors import abridged
from iff_fcu_app.core.sites import SiteRecord, unlearnable_classes
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.dataset import Dataset, DataWarning, Integers, Source
from iff_fcu_app.data.decoding.pixels import Trait
from iff_fcu_app.data.duplicates import Duplicates, repeated_pictures
from iff_fcu_app.data.look_alikes import look_alikes, patients_at

LIKE_A_MASK = re.compile(r"(?<![a-z])(?:masks?|seg|segmentations?|gt|groundtruth|superpixels)(?![a-z])", re.I)
NO_ANSWER = ("-1", "unknown", "unk", "uncertain", "unlabelled", "unlabeled", "missing", "-")
NO_PATIENT = (*NO_ANSWER, "none", "anonymous", "anon", "anonymized", "anonymised")
FLAT_AND_DEEP = (
    "are 16-bit or 32-bit files that have lost their contrast. Set data.value-range to min-max, or to the "
    "values of black and white."
)
MISLABELLED = (
    "seem to be signed CT that is declared unsigned, so air is white. Set data.repair-signed-ct=true."
)
DISPUTED_SHAPE = (
    "may be inverted. Their PresentationLUTShape contradicts their PhotometricInterpretation, which was "
    "followed. Look at the contact sheet of `iff-fcu inspect`."
)
BLANK_SLICES = 0.2  # the share of CT slices that may show nothing, as those above a head do


def find_warnings(
    assignment: Assignment,
    readable: Mapping[str, Integers],
    cached: NDArray[Any],
    copies: Duplicates,
    records: Collection[SiteRecord],
) -> list[DataWarning]:
    """Return all the warnings about some decoded data.

    Args:
        assignment: The images, with their sites and splits.
        readable: The rows of each site's readable images.
        cached: The cache's record of each row.
        copies: The pictures that occur more than once.
        records: The sites' counts.
    """
    rows = np.sort(np.concatenate(list(readable.values())))
    if not len(rows):
        return []
    traits = cached["traits"][rows]
    return [
        *assignment.dataset.warnings,
        *of_pictures(assignment.data, [assignment.dataset.sources[row] for row in rows.tolist()], traits),
        *_of_masks(assignment, rows, traits),
        *_of_labels(assignment),
        *_of_blank_targets(assignment, records),
        *_of_classes(assignment, records),
        *_of_copies(assignment.dataset, readable, cached, copies),
        *_of_patients(assignment, rows),
    ]


def of_pictures(
    data: DataSettings, sources: Sequence[Source], traits: NDArray[np.uint8]
) -> Iterator[DataWarning]:
    """Yield a warning for each way in which `sources`, with these `traits`, may have been decoded wrongly."""
    is_flat, is_ct, is_deep = ((traits & trait) > 0 for trait in (Trait.FLAT, Trait.CT, Trait.DEEP))
    window = f"level {data.window_level:g} and width {data.window_width:g}"
    set_window = "Set data.window-level and data.window-width, as in -600 and 1500 for the lungs."
    found = [
        (is_flat & is_deep, FLAT_AND_DEEP),
        (
            is_flat & ~is_deep & ~is_ct,
            "have next to no contrast, or are blank. Check how they were exported.",
        ),
        ((traits & Trait.MISLABELLED) > 0, MISLABELLED),
        ((traits & Trait.DISPUTED_SHAPE) > 0, DISPUTED_SHAPE),
    ]
    if np.sum(is_flat & is_ct) > BLANK_SLICES * is_ct.sum():
        found.append(
            (is_flat & is_ct, f"have lost their contrast in the CT window of {window}. {set_window}")
        )
    has_other_window = (traits & Trait.OTHER_WINDOW) > 0
    is_default = all(
        getattr(data, key) == getattr(DataSettings(), key) for key in ("window_level", "window_width")
    )
    if is_default and has_other_window.sum() > BLANK_SLICES * is_ct.sum():
        found.append(
            (
                has_other_window,
                f"ask for a CT window that is far from the brain window of {window}. {set_window}",
            )
        )
    for concerned, text in found:
        if concerned.any():
            examples = [sources[row] for row in np.flatnonzero(concerned).tolist()]
            yield DataWarning(f"{len(examples):,} of the {len(sources):,} images {text}", examples)


def _of_masks(assignment: Assignment, rows: Integers, traits: NDArray[np.uint8]) -> Iterator[DataWarning]:
    """Yield a warning if some of the `rows`, but not all, are named like masks or have two colours."""
    sources = [assignment.dataset.sources[row] for row in rows.tolist()]
    classes = {name.lower() for name in assignment.classes}

    def is_named(source: object) -> bool:
        steps = str(source).split("/")[-2:]
        return any(LIKE_A_MASK.search(step) for step in steps if step.lower() not in classes)

    is_mask = np.full(len(rows), False)
    for hint in (np.array(list(map(is_named, sources))), (traits & Trait.TWO_TONE) > 0):
        if not hint.all():
            is_mask |= hint
    if is_mask.any():
        yield DataWarning(
            f"{is_mask.sum():,} of the {len(rows):,} images look like masks, and would be trained on. Leave "
            'masks out by a pattern, as in data.exclude = ["*_mask.png"].',
            [source for source, found in zip(sources, is_mask, strict=True) if found],
        )


def _of_labels(assignment: Assignment) -> Iterator[DataWarning]:
    """Yield a warning for each kind of label that cannot be the name of one class."""
    classes = assignment.classes
    words = {
        name: {word.strip(" []'\"").casefold() for word in re.split(r"[|;,+&/]", name)} for name in classes
    }
    # A name such as "nevus, atypical" has a separator too, but its words are no classes of their own.
    plain = {word for own in words.values() if len(own) == 1 for word in own}
    joined = [name for name, own in words.items() if len(own) > 1 and ("|" in name or own <= plain)]
    if joined and assignment.dataset.annotations:
        yield DataWarning(
            f"{len(joined):,} of the {len(classes):,} classes look like several findings, such as "
            f"{abridged(joined, 3)}. Put | or ; between the findings in a cell."
        )
    elif joined:
        yield DataWarning(
            f"{len(joined):,} of the {len(classes):,} classes look like several labels in one cell, such as "
            f"{abridged(joined, 3)}. Each combination is taken for a class of its own. Choose one finding in "
            'data.label-map, as in "*Effusion*" = "effusion" and "*" = "other", or set data.task=multilabel.'
        )
    is_sign = sorted(classes) == ["-1", "1"]
    if unknown := [name for name in classes if name.lower() in NO_ANSWER and not is_sign]:
        yield DataWarning(
            f"The label {abridged(unknown)} is taken for a class, but seems to mean that the class is not "
            "known. "
            f'Leave its images out in data.label-map, as in "{unknown[0]}" = "".'
        )


def _of_blank_targets(assignment: Assignment, records: Collection[SiteRecord]) -> Iterator[DataWarning]:
    """Yield a warning if no annotated image has any class."""
    if assignment.dataset.annotations and not any(np.any(list(record.cases.values())) for record in records):
        yield DataWarning("No image has any class, so there is nothing to learn here. Check the annotations.")


def _of_classes(assignment: Assignment, records: Collection[SiteRecord]) -> Iterator[DataWarning]:
    """Yield a warning if some classes cannot be learnt. A real site leaves that to the server."""
    if isinstance(assignment.sites, OwnSite):
        return
    if text := unlearnable_classes(assignment.classes, records):
        yield DataWarning(text)
    classes_at_sites = [np.count_nonzero(record.counts["train"]) for record in records]
    if assignment.has_named_sites and max(classes_at_sites) == 1 and not assignment.dataset.annotations:
        yield DataWarning(
            "Each site trains on a single class, so the model can learn to tell the sites apart in place of "
            "the classes. Check that the sites and the labels are not one and the same."
        )


def _of_copies(
    dataset: Dataset, readable: Mapping[str, Integers], cached: NDArray[Any], found: Duplicates
) -> Iterator[DataWarning]:
    """Yield a warning for pictures that have two labels, and one for those both trained on and held out."""
    pictures = {name: cached["picture"][rows] for name, rows in readable.items()}
    disputed = []
    # Two people may well annotate one picture differently.
    for copies in () if dataset.annotations else repeated_pictures(readable, pictures):
        by_label = {dataset.labels.names[dataset.labels.codes[row]]: row for _, row in copies}
        if len(by_label) > 1:
            disputed.append(" = ".join(f"{dataset.sources[row]} ({name})" for name, row in by_label.items()))
    if disputed:
        yield DataWarning(
            f"Pictures that occur with contradictory labels: {len(disputed):,}. Correct or remove them.",
            disputed,
        )
    if leaks := found.across_splits:
        yield DataWarning(
            "Training pictures that have copies in validation or test, which flatter the scores: "
            f"{len(leaks):,}. Remove the copies, or give them one group.",
            [dataset.sources[copies[0][1]] for copies in leaks],
        )


def _of_patients(assignment: Assignment, rows: Integers) -> Iterator[DataWarning]:
    """Yield a warning for the IDs that look alike, and one for those that seem to be no single patient's."""
    dataset = assignment.dataset
    if dataset.groups is None:
        return
    alike = []
    for site in assignment.names if assignment.has_named_sites else [None]:
        for names in look_alikes(patients_at(assignment, site)):
            alike.append(" and ".join(f"'{name}'" for name in names) + (f" at {site}" if site else ""))
    if alike:
        yield DataWarning(
            f"Sets of patient IDs that differ only in leading zeros, punctuation or the width of digits: "
            f"{len(alike):,}. If they are one patient, a request for one spelling leaves the other's images "
            "in the model. Spell them alike.",
            alike,
        )
    sizes = Counter(dataset.groups[rows].tolist())
    usual = float(np.median(list(sizes.values())))
    crowds = [
        (size, dataset.group_names[group])
        for group, size in sizes.most_common()
        if size > max(len(rows) / 4, 10 * usual) or (size > 1 and dataset.group_names[group] in NO_PATIENT)
    ]
    if crowds and assignment.data.keep_groups:
        yield DataWarning(
            f"One group has {crowds[0][0]:,} of the {len(rows):,} images, which all go to one site and one "
            "split. If its ID stands for an unknown patient, leave those cells empty.",
            [f"the group '{name}'" for _, name in crowds],
        )
