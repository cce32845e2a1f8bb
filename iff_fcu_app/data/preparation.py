"""From the user's files to simulated sites: read the table, deal it out, and fill each site's cache."""

import hashlib
import importlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.config import DataSettings, SiteSettings
from iff_fcu_app.data.cache import DECODER_VERSION, Entry, check_room, keys_of
from iff_fcu_app.data.copies import Copies, find_copies
from iff_fcu_app.data.dataset import SPLITS, Dataset, Integers, Progress
from iff_fcu_app.data.partition import partition
from iff_fcu_app.data.sites import PreparedSites, site_digest
from iff_fcu_app.errors import InputError, abridged, printable
from iff_fcu_app.roster import Roster, SiteRecord


@dataclass(frozen=True)
class Preparation:
    sites: PreparedSites
    rows: dict[str, Integers]  # each site's readable images
    copies: Copies
    unreadable: dict[int, str]  # by row
    repaired: int

    def notes(self) -> list[str]:
        repair = f"Repaired, being signed data marked unsigned: {self.repaired:,} of the slices."
        return [repair] if self.repaired else []


class Layout:
    """Which image belongs to which site and split. No image has been opened yet."""

    def __init__(
        self, data: DataSettings, sites: SiteSettings, roster: Roster | None, progress: Progress
    ) -> None:
        self._data, self._sites = data, sites
        # Imported by name, so that a format pays only for its own libraries.
        reader = importlib.import_module(f"iff_fcu_app.data.{data.format.replace('-', '_')}")
        dataset: Dataset = reader.read(data, sites.split == "column", progress)
        self.classes = roster.classes if roster else data.classes or dataset.labels.names
        self.names = roster.sites if roster else sites.generated_names or _own_sites(dataset, data)
        self.dataset = replace(
            dataset,
            labels=dataset.labels.reordered(self.classes),
            sites=dataset.sites and dataset.sites.reordered(self.names),
        )
        site_of, self.split_of = partition(self.dataset, data, sites)
        # Split by split, so that each split is one slice of the site's cache.
        order = np.lexsort((self.split_of, site_of))
        edges = np.searchsorted(site_of[order], np.arange(len(self.names) + 1))
        self.rows = {
            name: order[edges[position] : edges[position + 1]]
            for position, name in enumerate(self.names)
            if not (roster and name in roster.gone)
        }
        self._check_sizes(self.rows)
        self._check_classes(roster)

    def notes(self) -> list[str]:
        dataset, notes = self.dataset, list(self.dataset.notes)
        if self._data.keep_groups and dataset.groups is None and self._data.format != "digits":
            notes.append(
                "No grouping by patient or lesion is known, so the split is by image. "
                "One patient can then be at two sites, or in training and test."
            )
        if dataset.sites and (new := dataset.sites.names[len(self.names) :]):
            notes.append(f"Left out, being no sites of this run: {abridged(new)}.")
        if dataset.sites and dataset.groups is not None:
            pairs = np.unique(dataset.groups * len(dataset.sites.names) + dataset.sites.codes)
            if shared := np.sum(np.bincount(pairs // len(dataset.sites.names)) > 1):
                notes.append(
                    f"Groups that appear at more than one site: {shared:,}. Each site's part is a group of "
                    "its own. If it is one patient, the parts can be in training and test, and removing "
                    "one site leaves the other's."
                )
        return notes

    def _check_sizes(self, rows: dict[str, Integers]) -> None:
        if idle := [name for name, each in rows.items() if 0 not in self.split_of[each]]:
            raise InputError(
                f"No training image at {abridged(idle)}. Restore those images or, for a new run, "
                "remove or join such sites."
            )
        for position, split in enumerate(SPLITS):
            if position not in self.split_of:
                raise InputError(
                    f"No site gets a {split} image. Use more images, or raise data.{split}-share."
                )

    def _check_classes(self, roster: Roster | None) -> None:
        labels = self.dataset.labels
        used = np.unique(labels.codes[np.concatenate(list(self.rows.values()))])
        if others := [labels.names[code] for code in used if code >= len(self.classes)]:
            known, remedy = "data.classes", "Add them there, or correct the labels."
            if roster:
                known, remedy = "the run's classes", "Restore the labels that it was trained on."
            raise InputError(
                f"The data has classes ({abridged(others)}) that are not among {known} "
                f"({abridged(self.classes)}). {remedy}"
            )
        if len(used) < 2 and not roster:
            raise InputError(
                f"The data has one class, '{self.classes[used[0]]}', and needs two. Check data.path and the labels."
            )

    def prepare(self, progress: Progress) -> Preparation:
        """Decode what the cache lacks. Unreadable images are left out, and returned."""
        entries = {name: Entry(self._entry_name(name), self._data.image_size) for name in self.rows}
        sources = {name: [self.dataset.sources[row] for row in rows] for name, rows in self.rows.items()}
        keys = {name: keys_of(each) for name, each in sources.items()}
        done, total = 0, sum(len(entry.missing(keys[name])) for name, entry in entries.items())
        check_room(total * 3 * self._data.image_size**2)

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress("Decoding images", done, max(done, total))

        unreadable, kept, cached, records = dict[int, str](), {}, {}, {}
        for name, entry in entries.items():
            rows = self.rows[name]
            with entry.held():
                faults = entry.fill(sources[name], keys[name], self._data.dicom, advance)
                kept[name], cached[name] = np.delete(rows, list(faults)), entry.records()
                self.dataset.labels.codes[kept[name]].tofile(entry.labels)
            unreadable |= {int(rows[position]): fault for position, fault in faults.items()}
            records[name] = self._record(kept[name], cached[name], rows[list(faults)])

        copies = find_copies(kept, {name: each["picture"] for name, each in cached.items()}, self.split_of)
        sites = PreparedSites(
            classes=self.classes,
            image_size=self._data.image_size,
            names=self.names,
            records={
                n: r.model_copy(update={"copies": copies.by_site.get(n, {})}) for n, r in records.items()
            },
            entries={name: entry.name for name, entry in entries.items()},
        )
        return Preparation(
            sites, kept, copies, unreadable, sum(record.repaired for record in records.values())
        )

    def usable(self, preparation: Preparation) -> list[str]:
        """Refuse data that cannot be trained on. Otherwise return what the user should be told."""
        faults = [f"{self.dataset.describe(r)}: {why}" for r, why in sorted(preparation.unreadable.items())]
        listing = abridged(faults, 50, "\n  ")
        if listing and not self._data.skip_unreadable:
            raise InputError(
                f"Cannot read {len(faults):,} of the images. Restore them or, for a new run, leave them out "
                f"with --set data.skip-unreadable=true:\n  {listing}"
            )
        self._check_sizes(preparation.rows)
        return preparation.notes() + ([f"Skipped, being unreadable:\n  {listing}"] if listing else [])

    def _record(self, rows: Integers, cached: NDArray[Any], skipped: Integers) -> SiteRecord:
        labels, splits = self.dataset.labels.codes[rows], self.split_of[rows]
        counts = {
            split: np.bincount(labels[splits == position], minlength=len(self.classes)).tolist()
            for position, split in enumerate(SPLITS)
        }
        return SiteRecord(
            digest=site_digest(cached, labels, [sum(each) for each in counts.values()]),
            counts=counts,
            skipped=tuple(printable(str(self.dataset.sources[row])) for row in skipped),
            repaired=int(cached["repaired"].sum()),
        )

    def _entry_name(self, site: str) -> str:
        data = self._data.model_dump(exclude={"skip_unreadable"})
        return hashlib.sha256(ascii([DECODER_VERSION, data, self._sites, site]).encode()).hexdigest()[:32]


def _own_sites(dataset: Dataset, data: DataSettings) -> tuple[str, ...]:
    if dataset.sites is None:
        raise InputError(
            f"sites.split = 'column', but the {data.format} format names no sites. "
            "Choose dirichlet or iid, or list the images in a table with a site column."
        )
    if len(dataset.sites.names) < 2:
        raise InputError(
            f"The data has one site, '{dataset.sites.names[0]}', and needs two. "
            "Check the site column, or choose sites.split=dirichlet."
        )
    return dataset.sites.names
