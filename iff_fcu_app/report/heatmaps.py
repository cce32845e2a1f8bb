"""The report's tables of sites by classes, without any count that could single out a patient."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from iff_fcu_app.core.sites import SiteRecord
from iff_fcu_app.core.store.audit_record import Effect

MOST_SITES, MOST_CLASSES, COLUMNS = 40, 24, 12


@dataclass(frozen=True)
class Cell:
    text: str
    shade: float = 0  # from -1, a loss, to 1


@dataclass(frozen=True)
class Heatmap:
    classes: list[str]
    rows: dict[str, list[Cell]]


class Heatmaps:
    """Of a large federation, the largest sites and classes are shown."""

    def __init__(
        self, classes: Sequence[str], sites: Mapping[str, SiteRecord], leaving: Collection[str]
    ) -> None:
        self._classes = classes
        self._counts = {name: np.sum(list(site.counts.values()), axis=0) for name, site in sites.items()}
        largest = sorted(sites, key=lambda name: (name not in leaving, -sites[name].size))[:MOST_SITES]
        self._sites = [name for name in sites if name in largest]
        totals = np.sum(list(self._counts.values()), axis=0)
        self._labels = sorted(np.argsort(-totals, kind="stable")[:MOST_CLASSES].tolist())
        self.cut = len(sites) > MOST_SITES or len(classes) > MOST_CLASSES

    def counts(self, min_count: int) -> list[Heatmap]:
        """The others are rounded, or a total would give a hidden count away."""
        most = max(counts.max() for counts in self._counts.values())
        cells = {}
        for site in self._sites:
            for label in self._labels:
                count = int(self._counts[site][label])
                rounded = round(count / min_count) * min_count
                hidden = Cell(f"<{min_count}")
                cells[site, label] = (
                    hidden if count < min_count else Cell(f"{rounded:,}", (rounded / most) ** 0.5)
                )
        return self._heatmaps(cells)

    def changes(self, effects: Sequence[Effect]) -> list[Heatmap]:
        change = {(each.site, each.label): each.after - each.before for each in effects}
        cells = {
            (site, label): Cell(f"{round(change[key]):+}" if round(change[key]) else "0", change[key] / 30)
            for site in self._sites
            for label in self._labels
            if (key := (site, self._classes[label])) in change
        }
        return self._heatmaps(cells) if cells else []

    def _heatmaps(self, cells: Mapping[tuple[str, int], Cell]) -> list[Heatmap]:
        """As many as a page's width needs."""
        parts = (self._labels[start : start + COLUMNS] for start in range(0, len(self._labels), COLUMNS))
        return [
            Heatmap(
                [self._classes[label] for label in part],
                {site: [cells.get((site, label), Cell("·")) for label in part] for site in self._sites},
            )
            for part in parts
        ]
