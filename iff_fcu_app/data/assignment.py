"""Reads the list of the user's images, and assigns each image to a site and a split."""

import importlib
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from iff_fcu_app.core.config import DataSettings, OwnSite, SiteSettings, short_name
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import SiteRegistry
from iff_fcu_app.data.dataset import SPLITS, TRAIN, Dataset, Integers, NameColumn, Progress
from iff_fcu_app.data.fingerprints import Fingerprints, fingerprints_of, path_fingerprints, pinned_splits
from iff_fcu_app.data.partition import CENTRAL, PUBLIC, group_numbers, partition


class Assignment:
    """Which image belongs to which site and split. No image has been decoded yet.

    Args:
        data: The settings that say where the data is, and how it is split.
        sites: The settings that say how images are assigned to sites.
        site_registry: The classes, sites and forget sets that the run has fixed, or None for a new run.
        progress: Is told how far the reading has come.

    Attributes:
        dataset: The images. Its first classes are `classes`, and its first sites are `names`.
        classes: The classes, in the order of the model's outputs.
        names: The names of all sites, including removed ones.
        parts: The run's forget sets.
        rows: The dataset's rows for each site and forget set that is not gone, ordered by split.
        split_of: Each row's split, as a position in SPLITS.
        group_of: Each row's group, as a number. An image whose group is unknown or not kept has its own.
        public: The rows of the images that are set aside as public.
        central: The rows of the central test set.

    Raises:
        InputError: The data cannot be read, or lacks the sites, splits or classes that a run needs.
    """

    def __init__(
        self, data: DataSettings, sites: SiteSettings, site_registry: SiteRegistry | None, progress: Progress
    ) -> None:
        self.data, self.sites = data, sites
        # A deployed site may lack a class or a split. The server checks the sites together.
        self._is_deployed = isinstance(sites, OwnSite)
        with_sites = sites.split == "column" and not self._is_deployed
        dataset = _read_dataset(data, with_sites, progress)
        if site_registry:
            self.classes = site_registry.classes
        else:
            self.classes = data.classes or dataset.labels.names
        self.names = _site_names(dataset, data, sites, site_registry)
        if self._is_deployed:  # all of the data is this one site's
            dataset = replace(dataset, sites=NameColumn(self.names, np.zeros_like(dataset.labels.codes)))
        self.dataset = replace(
            dataset,
            labels=dataset.labels.reordered(self.classes),
            sites=dataset.sites.reordered(self.names) if dataset.sites else None,
        )

        self._site_of, self.split_of = partition(self.dataset, data, sites)
        self.group_of = group_numbers(self.dataset, data)
        self.public = np.flatnonzero(self._site_of == PUBLIC)
        self.central = np.flatnonzero(self._site_of == CENTRAL)
        self.parts = site_registry.parts if site_registry else ()
        gone = site_registry.gone if site_registry else ()
        self.rows = self._rows_by_site(gone)
        for site in self.rows.keys() & {part.site for part in self.parts}:
            self._split_off_forget_sets(site, gone)
        self.check_sizes(self.rows)
        self._check_classes(site_registry)

    def rows_of(self, site: str) -> Integers:
        """Return all the dataset's rows that belong to `site`, including those of its forget sets."""
        return np.flatnonzero(self._site_of == self.names.index(site))

    def fingerprints(self, rows: Integers, depth: int) -> Fingerprints:
        """Return the path fingerprints of the images in `rows`, from each path's last `depth` steps."""
        return path_fingerprints([self.dataset.sources[row] for row in rows], self.data, depth)

    def _rows_by_site(self, gone: Collection[str]) -> dict[str, Integers]:
        """Return the rows of each site that is not `gone`.

        They are ordered by split, so that each split is one slice of the site's cache.
        """
        order = np.lexsort((self.split_of, self._site_of))
        edges = np.searchsorted(self._site_of[order], np.arange(len(self.names) + 1))
        rows = {}
        for position, name in enumerate(self.names):
            if name not in gone:
                rows[name] = order[edges[position] : edges[position + 1]]
        return rows

    def _split_off_forget_sets(self, site: str, gone: Collection[str]) -> None:
        """Take the forget sets' rows out of `site`. One that is not `gone` yet gets rows of its own."""
        rows = np.sort(self.rows[site])
        depth = 0  # no forget set has this depth, so the first one computes the fingerprints
        for part in self.parts:
            if part.site != site:
                continue
            if part.depth != depth:
                depth = part.depth
                fingerprints = self.fingerprints(rows, depth)
            removed_paths, _ = fingerprints_of(part)
            in_part = np.isin(fingerprints, removed_paths)
            if part.name not in gone:
                if not in_part.any():
                    raise InputError(f"The images of {part.name} are no longer in the data.")
                if part.unsplit:
                    self.split_of[rows[in_part]] = TRAIN
                self.rows[part.name] = self._ordered_by_split(rows[in_part])
            rows, fingerprints = rows[~in_part], fingerprints[~in_part]
            # Once the forget set's rows are deleted, the draw would put trained images into the test split.
            splits = pinned_splits(part, fingerprints)
            if splits is not None:
                self.split_of[rows] = splits
        self.rows[site] = self._ordered_by_split(rows)

    def _ordered_by_split(self, rows: Integers) -> Integers:
        return rows[np.argsort(self.split_of[rows], kind="stable")]

    def notes(self) -> list[str]:
        """Return what the user should be told about the data and its assignment."""
        dataset = self.dataset
        notes = list(dataset.notes)
        if self.data.keep_groups and dataset.groups is None and self.data.format != "digits":
            notes.append(
                "No grouping by patient or lesion is known, so the split is by image. "
                "One patient can then be at two sites, or in training and test."
            )
        if len(self.public) and self.data.format != "digits":
            notes.append(f"Set aside as public, by sites.public-share: {len(self.public):,} of the images.")
        if self.data.per_class and self.data.format != "rsna-ich":
            notes.append("data.per-class is ignored: only the rsna-ich format has a balanced subset.")
        new_sites = dataset.sites.names[len(self.names) :] if dataset.sites else ()
        if new_sites:
            notes.append(f"Left out, being no sites of this run: {abridged(new_sites)}.")
        if shared := _count_groups_at_several_sites(dataset):
            notes.append(
                f"Groups that appear at more than one site: {shared:,}. Each site's part is a group of "
                "its own. If it is one patient, the parts can be in training and test, and removing "
                "one site leaves the other's."
            )
        return notes

    def check_sizes(self, rows: dict[str, Integers]) -> None:
        """Raise an InputError if a site has no training image among its `rows`, or if a split is empty."""
        present = [name for name in self.names if name in rows]
        if idle := [name for name in present if TRAIN not in self.split_of[rows[name]]]:
            raise InputError(
                f"No training image at {abridged(idle)}. Restore those images or, for a new run, "
                "remove or join such sites."
            )
        for position, split in enumerate(SPLITS):
            if position not in self.split_of and not self._is_deployed:
                remedy = f"Use more images, or raise data.{split}-share."
                if self.data.keep_groups and self.dataset.groups is not None:
                    sizes = np.bincount(self.dataset.groups)
                    remedy += (
                        f" A group is never divided, and there are {len(sizes):,}, of up to "
                        f"{sizes.max():,} images. If they are not patients, set data.keep-groups=false."
                    )
                raise InputError(f"No site gets a {split} image. {remedy}")

    def _check_classes(self, site_registry: SiteRegistry | None) -> None:
        """Raise an InputError if an image has an unknown class, or if a new run has only one class."""
        labels = self.dataset.labels
        used = np.unique(labels.codes[np.concatenate([*self.rows.values(), self.central])])
        if others := [labels.names[code] for code in used if code >= len(self.classes)]:
            known, remedy = "data.classes", "Add them there, or correct the labels."
            if site_registry:
                known, remedy = "the run's classes", "Restore the labels that it was trained on."
            raise InputError(
                f"The data has classes ({abridged(others)}) that are not among {known} "
                f"({abridged(self.classes)}). {remedy}"
            )
        if len(used) < 2 and not (site_registry or self._is_deployed):
            raise InputError(
                f"The data has one class, '{self.classes[used[0]]}', and needs two. "
                "Check data.path and the labels."
            )


def _read_dataset(data: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """Return the images as the reader of `data.format` lists them."""
    # The reader is imported by name, so that a format pays only for its own libraries.
    module = "torch_dataset" if ":" in data.format else data.format.replace("-", "_")
    reader = importlib.import_module(f"iff_fcu_app.data.readers.{module}")
    try:
        dataset: Dataset = reader.read(data, with_sites, progress)
    except InputError as error:  # its message may quote any cell or file
        redacted = f"Its data cannot be read in the format '{data.format}'. Its own log says why."
        raise InputError(str(error), redacted) from None
    return dataset


def _count_groups_at_several_sites(dataset: Dataset) -> int:
    if dataset.sites is None or dataset.groups is None:
        return 0
    site_count = len(dataset.sites.names)
    pairs = np.unique(dataset.groups * site_count + dataset.sites.codes)  # one number per group and site
    sites_per_group = np.bincount(pairs // site_count)
    return int(np.sum(sites_per_group > 1))


def _site_names(
    dataset: Dataset, data: DataSettings, sites: SiteSettings, site_registry: SiteRegistry | None
) -> tuple[str, ...]:
    """Return the sites' names: a deployed site's own, the run's, generated ones, or those in the data."""
    if isinstance(sites, OwnSite):
        return (sites.name,)
    if site_registry:
        return site_registry.sites
    if sites.generated_names:
        return sites.generated_names
    if dataset.sites is None:
        raise InputError(
            f"sites.split = 'column', but the {short_name(data.format)} format names no sites. "
            "Choose dirichlet or iid, or list the images in a table with a site column."
        )
    if len(dataset.sites.names) < 2:
        raise InputError(
            f"The data has one site, '{dataset.sites.names[0]}', and needs two. "
            "Check the site column, or choose sites.split=dirichlet."
        )
    return dataset.sites.names
