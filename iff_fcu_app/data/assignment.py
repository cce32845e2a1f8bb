"""Reads the user's table, and deals it out to sites and splits."""

import importlib
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from iff_fcu_app.core.config import DataSettings, OwnSite, SiteSettings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import SiteRegistry
from iff_fcu_app.data.dataset import SPLITS, Dataset, Integers, NameColumn, Progress
from iff_fcu_app.data.fingerprints import Fingerprints, fingerprints_of, path_fingerprints, pinned_splits
from iff_fcu_app.data.partition import PUBLIC, partition


class Assignment:
    """Which image belongs to which site and split. No image has been opened yet."""

    def __init__(
        self, data: DataSettings, sites: SiteSettings, site_registry: SiteRegistry | None, progress: Progress
    ) -> None:
        self.data, self.sites = data, sites
        # Imported by name, so that a format pays only for its own libraries.
        reader = importlib.import_module(f"iff_fcu_app.data.readers.{data.format.replace('-', '_')}")
        # A deployed site may lack a class or a split. The server checks the sites together.
        self._alone = isinstance(sites, OwnSite)
        try:
            dataset: Dataset = reader.read(data, sites.split == "column" and not self._alone, progress)
        except InputError as error:  # which may quote any cell or file
            redacted = f"Its data cannot be read in the format '{data.format}'. Its own log says why."
            raise InputError(str(error), redacted) from None
        self.classes = site_registry.classes if site_registry else data.classes or dataset.labels.names
        self.names: tuple[str, ...]
        if isinstance(sites, OwnSite):
            self.names = (sites.name,)
            dataset = replace(dataset, sites=NameColumn(self.names, np.zeros_like(dataset.labels.codes)))
        else:
            self.names = (
                site_registry.sites if site_registry else sites.generated_names or _own_sites(dataset, data)
            )
        self.dataset = replace(
            dataset,
            labels=dataset.labels.reordered(self.classes),
            sites=dataset.sites and dataset.sites.reordered(self.names),
        )
        site_of, self.split_of = partition(self.dataset, data, sites)
        self._site_of, self.public = site_of, np.flatnonzero(site_of == PUBLIC)
        # Split by split, so that each split is one slice of the site's cache.
        order = np.lexsort((self.split_of, site_of))
        edges = np.searchsorted(site_of[order], np.arange(len(self.names) + 1))
        self.rows = {
            name: order[edges[position] : edges[position + 1]]
            for position, name in enumerate(self.names)
            if not (site_registry and name in site_registry.gone)
        }
        self.parts = site_registry.parts if site_registry else ()
        for site in self.rows.keys() & {part.site for part in self.parts}:
            self._take_parts_from(site, site_registry.gone if site_registry else ())
        self.check_sizes(self.rows)
        self._check_classes(site_registry)

    def rows_of(self, site: str) -> Integers:
        """With those of its removed parts."""
        return np.flatnonzero(self._site_of == self.names.index(site))

    def fingerprints(self, rows: Integers, depth: int) -> Fingerprints:
        return path_fingerprints([self.dataset.sources[row] for row in rows], self.data, depth)

    def _take_parts_from(self, site: str, gone: Collection[str]) -> None:
        def by_split(rows: Integers) -> Integers:
            return rows[np.argsort(self.split_of[rows], kind="stable")]

        rows, depth = np.sort(self.rows[site]), 0
        for part in (part for part in self.parts if part.site == site):
            if part.depth != depth:
                fingerprints = self.fingerprints(rows, depth := part.depth)
            own = np.isin(fingerprints, fingerprints_of(part)[0])
            if part.name not in gone:
                if not own.any():
                    raise InputError(f"The images of {part.name} are no longer in the data.")
                if part.unsplit:
                    self.split_of[rows[own]] = 0
                self.rows[part.name] = by_split(rows[own])
            rows, fingerprints = rows[~own], fingerprints[~own]
            # Once the part's rows are deleted, the draw would put trained images into the test split.
            if (splits := pinned_splits(part, fingerprints)) is not None:
                self.split_of[rows] = splits
        self.rows[site] = by_split(rows)

    def notes(self) -> list[str]:
        dataset, notes = self.dataset, list(self.dataset.notes)
        if self.data.keep_groups and dataset.groups is None and self.data.format != "digits":
            notes.append(
                "No grouping by patient or lesion is known, so the split is by image. "
                "One patient can then be at two sites, or in training and test."
            )
        if len(self.public) and self.data.format != "digits":
            notes.append(f"Set aside as public, by sites.public-share: {len(self.public):,} of the images.")
        if self.data.per_class and self.data.format != "rsna-ich":
            notes.append("data.per-class is ignored: only the rsna-ich format has a balanced subset.")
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

    def check_sizes(self, rows: dict[str, Integers]) -> None:
        if idle := [name for name in self.names if name in rows and 0 not in self.split_of[rows[name]]]:
            raise InputError(
                f"No training image at {abridged(idle)}. Restore those images or, for a new run, "
                "remove or join such sites."
            )
        for position, split in enumerate(SPLITS):
            if position not in self.split_of and not self._alone:
                remedy = f"Use more images, or raise data.{split}-share."
                if self.data.keep_groups and self.dataset.groups is not None:
                    sizes = np.bincount(self.dataset.groups)
                    remedy += (
                        f" A group is never divided, and there are {len(sizes):,}, of up to "
                        f"{sizes.max():,} images. If they are not patients, set data.keep-groups=false."
                    )
                raise InputError(f"No site gets a {split} image. {remedy}")

    def _check_classes(self, site_registry: SiteRegistry | None) -> None:
        labels = self.dataset.labels
        used = np.unique(labels.codes[np.concatenate(list(self.rows.values()))])
        if others := [labels.names[code] for code in used if code >= len(self.classes)]:
            known, remedy = "data.classes", "Add them there, or correct the labels."
            if site_registry:
                known, remedy = "the run's classes", "Restore the labels that it was trained on."
            raise InputError(
                f"The data has classes ({abridged(others)}) that are not among {known} "
                f"({abridged(self.classes)}). {remedy}"
            )
        if len(used) < 2 and not (site_registry or self._alone):
            raise InputError(
                f"The data has one class, '{self.classes[used[0]]}', and needs two. "
                "Check data.path and the labels."
            )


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
