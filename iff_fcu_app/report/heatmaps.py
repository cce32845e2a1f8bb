"""Builds the report's heatmaps of sites by classes, without any count that could single out a patient."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from iff_fcu_app.core.metrics import Evaluation, over_sites
from iff_fcu_app.core.sites import SiteRecord
from iff_fcu_app.core.store.audit_record import Effect
from iff_fcu_app.core.tasks.task import Task

MOST_SITES = 40
MOST_CLASSES = 24
CLASSES_PER_HEATMAP = 12  # as many columns as fit on a page
FULL_SHADE_POINTS = 30  # the change in the score that gets the deepest colour


@dataclass(frozen=True)
class Cell:
    """One cell of a heatmap.

    Attributes:
        text: What the cell shows.
        shade: The depth of its colour, which is full at -1 and at 1. A negative shade marks a loss.
    """

    text: str
    shade: float = 0


@dataclass(frozen=True)
class Heatmap:
    """One shaded table, which is narrow enough for a page.

    Attributes:
        classes: The names of the classes, which head the columns.
        rows: Each site's cells, by the site's name.
    """

    classes: list[str]
    rows: dict[str, list[Cell]]


class Heatmaps:
    """Builds a run's heatmaps. Of a large federation, it shows only the largest sites and classes.

    Args:
        classes: The names of all classes.
        sites: The record of each site, by its name.
        leaving: The sites that are shown in preference to larger ones.

    Attributes:
        truncated: Whether some sites or classes are left out.
    """

    def __init__(
        self, classes: Sequence[str], sites: Mapping[str, SiteRecord], leaving: Collection[str]
    ) -> None:
        self._classes = classes
        self._counts = {name: np.sum(list(site.by_class.values()), axis=0) for name, site in sites.items()}
        chosen_sites = sorted(sites, key=lambda name: (name not in leaving, -sites[name].size))[:MOST_SITES]
        self._sites = [name for name in sites if name in chosen_sites]
        class_totals = sum(self._counts.values(), np.zeros(len(classes), np.int64))
        largest_classes = np.argsort(-class_totals, kind="stable")[:MOST_CLASSES]
        self._labels = sorted(largest_classes.tolist())
        self.truncated = len(sites) > MOST_SITES or len(classes) > MOST_CLASSES

    def counts(self, min_count: int) -> list[Heatmap]:
        """Return heatmaps of the number of images that each site has in each class.

        A count below `min_count` is hidden. The other counts are rounded to multiples of it, since a total
        would otherwise give a hidden count away.
        """
        if not self._counts:
            return []
        largest_count = max(counts.max() for counts in self._counts.values())
        cells = {}
        for site in self._sites:
            for label in self._labels:
                count = int(self._counts[site][label])
                if count < min_count:
                    cells[site, label] = Cell(f"<{min_count}")
                else:
                    rounded = round(count / min_count) * min_count
                    cells[site, label] = Cell(f"{rounded:,}", (rounded / largest_count) ** 0.5)
        return self._lay_out(cells)

    def scores(self, task: Task, evaluation: Evaluation, min_count: int) -> list[Heatmap]:
        """Return heatmaps of the `task`'s test scores in `evaluation`, of classes with `min_count` images."""
        cells = {}
        for site in evaluation.keys() & self._sites:
            stats = over_sites(evaluation, [site], "test")
            scores, cases = task.by_class(stats), task.cases(stats)
            for label in self._labels:
                if cases[label] >= min_count and not np.isnan(scores[label]):
                    lead = (scores[label] - task.chance) / (100 - task.chance)
                    cells[site, label] = Cell(f"{scores[label]:.1f}", lead)
        return self._lay_out(cells) if cells else []

    def changes(self, effects: Sequence[Effect]) -> list[Heatmap]:
        """Return heatmaps of the change in the score by site and class, or none if `effects` fill no cell."""
        changes = {(effect.site, effect.label): effect.after - effect.before for effect in effects}
        cells = {}
        for site in self._sites:
            for label in self._labels:
                change = changes.get((site, self._classes[label]))
                if change is not None:
                    points = round(change)
                    cells[site, label] = Cell(f"{points:+}" if points else "0", change / FULL_SHADE_POINTS)
        return self._lay_out(cells) if cells else []

    def _lay_out(self, cells: Mapping[tuple[str, int], Cell]) -> list[Heatmap]:
        """Spread the `cells` over as many heatmaps as a page's width requires. A missing cell shows a dot."""
        heatmaps = []
        for start in range(0, len(self._labels), CLASSES_PER_HEATMAP):
            labels = self._labels[start : start + CLASSES_PER_HEATMAP]
            rows = {}
            for site in self._sites:
                rows[site] = [cells.get((site, label), Cell("·")) for label in labels]
            heatmaps.append(Heatmap([self._classes[label] for label in labels], rows))
        return heatmaps
