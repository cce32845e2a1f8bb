"""Prepares the data as a job would, and describes it without training."""

from collections.abc import Callable

import numpy as np

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, printable
from iff_fcu_app.core.events import Event, as_progress
from iff_fcu_app.core.store.files import size_of
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.cache import RECORD, cache_folder
from iff_fcu_app.data.dataset import SPLITS
from iff_fcu_app.data.duplicates import Rows
from iff_fcu_app.data.preparation import prepare
from iff_fcu_app.report.inspection import ImagePlace, Inspection, SiteContents, UnreadableImage


def inspect_data(settings: Settings, show: Callable[[Event], None]) -> Inspection:
    """Decode the data of `settings` into the cache and describe it, with the progress going to `show`.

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
        class_sizes = np.sum(list(record.counts.values()), 0).tolist()
        split_sizes = {split: sum(counts) for split, counts in record.counts.items()}
        sites.append(
            SiteContents(
                name=name,
                classes=dict(zip(assignment.classes, class_sizes, strict=True)),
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
        refusal=refusal,
        cache=cache_folder(),
        cache_bytes=in_entries + public * (3 * settings.data.image_size**2 + RECORD.itemsize),
    )
