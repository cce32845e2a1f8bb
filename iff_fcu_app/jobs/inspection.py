"""Prepares the data as a job would, and describes it without training."""

from collections.abc import Callable

import numpy as np

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, printable
from iff_fcu_app.core.events import Event, as_progress
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.cache import RECORD, cache_folder
from iff_fcu_app.data.dataset import SPLITS
from iff_fcu_app.data.duplicates import Rows
from iff_fcu_app.data.preparation import prepare
from iff_fcu_app.report.inspection import ImagePlace, Inspection, SiteContents, UnreadableImage


def inspect_data(settings: Settings, show: Callable[[Event], None]) -> Inspection:
    assignment = Assignment(settings.data, settings.sites, None, as_progress(show))
    preparation = prepare(assignment, as_progress(show))
    dataset, records = assignment.dataset, preparation.sites.records
    groups = dataset.groups if settings.data.keep_groups else None
    try:
        preparation.usable()
        refusal = None
    except InputError as error:
        refusal = str(error).partition(":\n")[0].removesuffix(".") + "."

    def path(row: int) -> str:
        return printable(str(dataset.sources[row]))

    def places(same: Rows) -> list[ImagePlace]:
        return [ImagePlace(path=path(r), site=site, split=SPLITS[assignment.split_of[r]]) for site, r in same]

    sites = [
        SiteContents(
            name=name,
            classes=dict(
                zip(assignment.classes, np.sum(list(record.counts.values()), 0).tolist(), strict=True)
            ),
            groups=None if groups is None else len(np.unique(groups[preparation.rows[name]])),
            **{split: sum(counts) for split, counts in record.counts.items()},
        )
        for name, record in records.items()
    ]
    images = sum(record.size for record in records.values())
    public = len(set(assignment.public.tolist()) - preparation.unreadable.keys())
    return Inspection(
        images=images,
        public=public,
        classes=list(assignment.classes),
        sites=sites,
        copies_across_sites=[places(same) for same in preparation.copies.across_sites],
        copies_across_splits=[places(same) for same in preparation.copies.across_splits],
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
        cache_bytes=(images + public) * (3 * settings.data.image_size**2 + RECORD.itemsize) + 8 * images,
    )
