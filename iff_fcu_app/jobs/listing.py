"""Lists which image of a simulation belongs to which site and split, and which have been removed."""

from collections.abc import Callable, Iterator

import numpy as np
from pydantic import BaseModel

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.events import Event, as_progress
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.assignment_table import NONE
from iff_fcu_app.data.dataset import SPLITS, Integers
from iff_fcu_app.data.preparation import Preparation, prepare


class AssignedImage(BaseModel, frozen=True):
    """One image of a simulation, and its place in the run.

    Attributes:
        path: The image's file or, if it has none, its array and its row, as in "digits[17]".
        site: Its site. It is empty for an image of the central test set.
        split: `train`, `validation` or `test`. It is empty for an image that never had one, being an
            erased patient's new scan, or if a run of format 1 no longer knows it.
        removed: Whether a served request has removed it, by itself or with its site.
    """

    path: str
    site: str
    split: str
    removed: bool


def list_partition(run: RunFolder, settings: Settings, show: Callable[[Event], None]) -> list[AssignedImage]:
    """Return the images of the simulation in `run`, site by site. No removed image's file is opened.

    Args:
        run: The run folder.
        settings: The run's settings, which say where the data is now.
        show: Is told how far the reading has come.

    Raises:
        InputError: The sites are real, or the data is not that of the run.
    """
    if settings.deployed:
        raise InputError(
            "The run's sites are real, and only they know their images. This is for simulations."
        )
    timeline = run.timeline()
    assignment = Assignment(settings.data, settings.sites, timeline.site_registry(), as_progress(show))
    preparation = prepare(assignment, as_progress(show))
    records = preparation.sites.records
    if changed := [site for site, digest in timeline.remaining().items() if records[site].digest != digest]:
        raise InputError(
            f"The images or labels of {abridged(changed)} are not those that {run.path} was trained on. "
            "Restore them, or point data.path to the original data."
        )
    return list(_images(preparation, timeline))


def _images(preparation: Preparation, timeline: Timeline) -> Iterator[AssignedImage]:
    assignment = preparation.assignment
    new = set(assignment.new.tolist())

    def image(row: int, site: str, removed: bool, split_is_known: bool = True) -> AssignedImage:
        split = SPLITS[assignment.split_of[row]] if split_is_known else ""
        return AssignedImage(
            path=str(assignment.dataset.sources[row]), site=site, split=split, removed=removed
        )

    for site in assignment.names:
        rows = assignment.rows_of(site)
        is_removed = ~np.isin(rows, assignment.rows.get(site, ()))
        splits = assignment.split_of[rows[is_removed]]
        known = assignment.is_stored or _has_recorded_splits(splits, site, timeline)
        for row, removed in zip(rows.tolist(), is_removed.tolist(), strict=True):
            if row not in preparation.unreadable and row not in new:
                yield image(row, site, removed, (known and assignment.entry_of[row] != NONE) or not removed)
    for row in assignment.central.tolist():
        if row not in preparation.unreadable:
            yield image(row, "", removed=False)


def _has_recorded_splits(splits: Integers, site: str, timeline: Timeline) -> bool:
    """Return whether the `splits` of the removed images of `site` have the sizes that are on record."""
    records = timeline.trained_on()
    names = [site, *(part.name for part in timeline.site_registry().parts if part.site == site)]
    removed = [records[name] for name in names if name in timeline.removed()]
    sizes = [sum(sum(record.counts[split]) for record in removed) for split in SPLITS]
    return bool(np.bincount(splits, minlength=len(SPLITS)).tolist() == sizes)
