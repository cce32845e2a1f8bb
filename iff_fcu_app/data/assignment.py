"""Reads the list of the user's images, and assigns each image to a site and a split."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from iff_fcu_app.core.config import DataSettings, OwnSite, SiteSettings, short_name
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import SiteRegistry
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.data.assignment_table import NONE, PRESENT, AssignmentTable, Mask
from iff_fcu_app.data.dataset import SPLITS, TRAIN, Dataset, Integers, NameColumn, Progress, is_deleted
from iff_fcu_app.data.decoding.decoder import Decoder
from iff_fcu_app.data.fingerprints import FINGERPRINT, is_among, patient_fingerprints
from iff_fcu_app.data.format_1_parts import fingerprints_of, path_fingerprints, pinned_splits
from iff_fcu_app.data.matching import match_entries
from iff_fcu_app.data.partition import CENTRAL, LEFT_OUT, PUBLIC, group_numbers, partition
from iff_fcu_app.data.readers.formats import check_format
from iff_fcu_app.data.readers.lookup import where_they_seem_to_be
from iff_fcu_app.data.site_store import stored_table


class Assignment:
    """Which image belongs to which site and split. No image has been decoded yet.

    A run's first job draws the sites and the splits. Later jobs take them from the stored assignment.

    Args:
        data: The settings that say where the data is, and how it is split.
        sites: The settings that say how images are assigned to sites.
        site_registry: The classes, sites and forget sets that the run has fixed, or None for a new run.
        progress: Is told how far the reading has come.

    Attributes:
        dataset: The images. Its first classes are `classes`, and its first sites are `names`.
        classes: The classes, in the order of the model's outputs.
        task: The run's task.
        decoder: Decodes the images and their annotations.
        names: The names of all sites, including removed ones.
        site_registry: The run's sites and forget sets. For a new run, it has just the classes and the names.
        rows: The dataset's rows for each site and forget set that is not gone, ordered by split.
        site_of: Each row's site, as a position in `names`, or one of `partition`'s negative numbers.
        split_of: Each row's split, as a position in SPLITS.
        part_of: Each row's forget set, as a position among the registry's, or NONE.
        group_of: Each row's group, as a number. An image whose group is unknown or not kept has its own.
        public: The rows of the images that are set aside as public.
        central: The rows of the central test set.
        table: The assignment's entries. After a draw, there are none until the images have been decoded.
        is_stored: Whether those entries are stored ones.
        entry_of: Each row's entry, or NONE.
        patients: The fingerprint of each row's patient.
        new: The rows that the run has not accepted yet.
        left_out: The rows that are copies of removed images, or are an erased patient's.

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
        dataset = read_dataset(data, with_sites, progress)
        if site_registry:
            self.classes = site_registry.classes
        else:
            check_files_are_found(dataset, data)
            self.classes = data.classes or dataset.labels.names
        self.names = _site_names(dataset, data, sites, site_registry)
        if self._is_deployed:  # all of the data is this one site's
            dataset = replace(dataset, sites=NameColumn(self.names, np.zeros_like(dataset.labels.codes)))
        self.dataset = replace(
            dataset.with_classes(self.classes),
            sites=dataset.sites.reordered(self.names) if dataset.sites else None,
        )
        self.task, self.decoder = find_task(data.task, self.classes), Decoder(data, self.classes)

        self.site_registry = site_registry or SiteRegistry(classes=self.classes, sites=self.names)
        self.group_of = group_numbers(self.dataset, data)
        self.part_of = np.full(len(self.group_of), NONE)
        self.entry_of = np.full(len(self.group_of), NONE)
        self.patients = np.zeros(len(self.group_of), FINGERPRINT)
        self.new = self.left_out = np.empty(0, np.int64)
        self.table = stored_table(site_registry)
        self.is_stored = self.table is not None
        if self.table is None:
            self._draw()
        else:
            self.patients = patient_fingerprints(self.dataset, self.table.key)
            wanted = np.flatnonzero(self._at_remaining_sites())
            self.follow(self.table, match_entries(self.dataset, data, self.table, self.patients, wanted))
        self.check_sizes(self.rows)
        self._check_classes(site_registry)

    @property
    def has_named_sites(self) -> bool:
        """Whether the data says which site an image belongs to, so that each site has its own patients."""
        return self.dataset.sites is not None

    def rows_of(self, site: str) -> Integers:
        """Return all the dataset's rows that belong to `site`, including those of its forget sets."""
        return np.flatnonzero(self.site_of == self.names.index(site))

    def host_of(self, name: str) -> str:
        """Return the site that holds the forget set `name`, or `name` itself if that is a whole site."""
        return next((part.site for part in self.site_registry.parts if part.name == name), name)

    def follow(self, table: AssignmentTable, entry_of: Integers) -> None:
        """Take the sites and the splits from `table`, in which `entry_of` has each row's entry."""
        self.table, self.entry_of = table, entry_of
        known = entry_of != NONE
        entries = table.entries[entry_of]
        numbers = np.array([self.names.index(n) if n in self.names else LEFT_OUT for n in table.header.sites])
        stored_sites = np.where(entries["site"] < 0, entries["site"], numbers[entries["site"].clip(0)])
        self.site_of = np.where(
            known, stored_sites, self.dataset.sites.codes if self.dataset.sites else LEFT_OUT
        )
        self.split_of = np.where(known, entries["split"], TRAIN).astype(np.int64)
        self.part_of = np.where(known, table.part_numbers(self.site_registry.parts)[entry_of], NONE)

        gone = [number for number, name in enumerate(self.names) if name in self.site_registry.gone]
        stays = self._at_remaining_sites() & ~np.isin(self.site_of, gone) & (self.part_of == NONE)
        is_left_out = stays & (
            self._of_erased_patients(table) | known & table.left_out(self.site_registry)[entry_of]
        )
        is_present = known & (entries["state"] == PRESENT)
        self.left_out = np.flatnonzero(is_left_out)
        unaccepted = np.flatnonzero(stays & ~is_left_out & ~is_present).tolist()
        # A row that has outlived its file stands for no image.
        self.new = np.array(
            [row for row in unaccepted if not (known[row] and self.dataset.is_deleted(row))],
            np.int64,
        )
        self._gather_rows(is_present & ~is_left_out, table.header.sites)

    def _at_remaining_sites(self) -> Mask:
        """Return which rows the data gives to no other site than one of the run's that is not gone."""
        if self.dataset.sites is None:
            return np.full(len(self.group_of), True)
        numbers = [number for number, name in enumerate(self.names) if name not in self.site_registry.gone]
        return np.isin(self.dataset.sites.codes, numbers)

    def _of_erased_patients(self, table: AssignmentTable) -> Mask:
        """Return which rows are of an erased patient. Each named site may use an ID for another person."""
        parts = self.site_registry.parts
        if not self.has_named_sites:
            return is_among(self.patients, table.erased_patients(parts))
        erased = np.full(len(self.patients), False)
        for site in {part.site for part in parts}:
            at_site = table.erased_patients([part for part in parts if part.site == site])
            erased |= (self.site_of == self.names.index(site)) & is_among(self.patients, at_site)
        return erased

    def _draw(self) -> None:
        """Draw the sites and the splits, and find the forget sets of format 1 among them."""
        self.site_of, self.split_of = partition(self.dataset, self.data, self.sites)
        for site in {part.site for part in self.site_registry.parts if part.is_format_1}:
            self._find_format_1_parts(site)
        self._gather_rows(np.full(len(self.site_of), True), self.names)

    def _find_format_1_parts(self, site: str) -> None:
        rows = self.rows_of(site)
        depth = 0  # no forget set has this depth, so the first one computes the fingerprints
        for number, part in enumerate(self.site_registry.parts):
            if part.site != site or not part.is_format_1:
                continue
            if part.depth != depth:
                depth = part.depth
                paths = path_fingerprints([self.dataset.sources[row] for row in rows], self.data, depth)
            in_part = np.isin(paths, fingerprints_of(part)[0])
            self.part_of[rows[in_part]] = number
            rows, paths = rows[~in_part], paths[~in_part]
            # Once the forget set's rows are deleted, the draw would put trained images into the test split.
            splits = pinned_splits(part, paths)
            if splits is not None:
                self.split_of[rows] = splits

    def _gather_rows(self, in_use: Mask, assigned: Sequence[str]) -> None:
        """Set the rows of each of the `assigned` sites and of their forget sets, from those `in_use`."""
        parts, gone = self.site_registry.parts, self.site_registry.gone
        for number, part in enumerate(parts):
            if part.unsplit and part.name not in gone:
                self.split_of[self.part_of == number] = TRAIN
        self.public = np.flatnonzero(in_use & (self.site_of == PUBLIC))
        self.central = np.flatnonzero(in_use & (self.site_of == CENTRAL))

        owner = np.where(self.part_of == NONE, self.site_of, len(self.names) + self.part_of)
        owner[~in_use | (self.part_of == NONE) & (self.site_of >= len(self.names))] = LEFT_OUT
        # Within a split, the images come in the order in which the run accepted them.
        order = np.lexsort((self.entry_of, self.split_of, owner))
        edges = np.searchsorted(owner[order], np.arange(len(self.names) + len(parts) + 1))
        hosts = {name: name for name in self.names} | {part.name: part.site for part in parts}
        self.rows = {}
        for number, (name, host) in enumerate(hosts.items()):
            if host in assigned and name not in gone and host not in gone:
                self.rows[name] = order[edges[number] : edges[number + 1]]

    def notes(self) -> list[str]:
        """Return what the user should be told about the data and its assignment."""
        dataset = self.dataset
        notes = [*dataset.notes, *filter(None, [dataset.caught_by_star])]
        if self.data.keep_groups and dataset.groups is None and self.data.format != "digits":
            notes.append(
                "No grouping by patient or lesion is known, so the split is by image. "
                "One patient can then be at two sites, or in training and test."
            )
        if len(self.public) and self.data.format != "digits":
            notes.append(f"Set aside as public, by sites.public-share: {len(self.public):,} of the images.")
        if scoring := [name for name in self.names if name in self.rows and self._only_scores(name)]:
            notes.append(
                f"These sites have no training image, and only score the models: {abridged(scoring)}."
            )
        if self.data.format not in ("table", "coco") and (self.data.images or self.data.class_columns):
            notes.append("data.images and data.class-columns are ignored: only the format table has them.")
        if self.data.per_class and self.data.format != "rsna-ich":
            notes.append("data.per-class is ignored: only the rsna-ich format has a balanced subset.")
        new_sites = dataset.sites.names[len(self.names) :] if dataset.sites else ()
        if new_sites:
            notes.append(
                f"Left out, being no sites of this run: {abridged(new_sites)}. "
                "`iff-fcu train-more --accept-new-data` lets them join."
            )
        if shared := _count_groups_at_several_sites(dataset):
            notes.append(
                f"Groups that appear at more than one site: {shared:,}. Each site's part is a group of "
                "its own. If it is one patient, the parts can be in training and test, and removing "
                "one site leaves the other's."
            )
        return notes

    def check_sizes(self, rows: dict[str, Integers]) -> None:
        """Raise an InputError if a site has lost all its training images from `rows`, or a split is empty."""
        idle = [name for name in self.names if name in rows and TRAIN not in self.split_of[rows[name]]]
        if idle := [name for name in idle if not (len(rows[name]) and self._only_scores(name))]:
            raise InputError(
                f"No training image at {abridged(idle)}. Restore those images or, for a new run, "
                "remove or join such sites."
            )
        for position, split in enumerate(SPLITS):
            if position not in self.split_of and not (self._is_deployed or self.is_stored):
                remedy = f"Use more images, or raise data.{split}-share."
                if self.data.keep_groups and self.dataset.groups is not None:
                    sizes = np.bincount(self.dataset.groups)
                    remedy += (
                        f" A group is never divided, and there are {len(sizes):,}, of up to "
                        f"{sizes.max():,} images. If they are not patients, set data.keep-groups=false."
                    )
                raise InputError(f"No site gets a {split} image. {remedy}")

    def _only_scores(self, site: str) -> bool:
        """Return whether the data has never given `site` anything but validation and test images."""
        if self.table is not None and self.is_stored:
            return TRAIN not in self.table.entries["split"][self.table.at([site])]
        return self.dataset.splits is not None and TRAIN not in self.dataset.splits[self.rows_of(site)]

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
        if len(used) < 2 and not (site_registry or self._is_deployed or self.dataset.annotations):
            raise InputError(
                f"The data has one class, '{self.classes[used[0]]}', and needs two. "
                "Check data.path and the labels."
            )


def sites_in_data(data: DataSettings, progress: Progress) -> tuple[str, ...]:
    """Return the names of the sites to which the data gives its images."""
    sites = read_dataset(data, True, progress).sites
    return sites.names if sites else ()


def check_files_are_found(dataset: Dataset, data: DataSettings) -> None:
    """Raise an InputError if none of the files of `dataset` exists, and say where they seem to be."""
    if not all(map(is_deleted, dataset.sources)):
        return
    redacted = "No row of its table finds its file. Its own log says more. It may need images-path."
    if data.format != "table":
        raise InputError(
            f"None of the images is there, such as {dataset.sources[0]}. Unpack them there.", redacted
        )
    sources = [Path(str(source)) for source in dataset.sources]
    raise InputError(where_they_seem_to_be(sources, Path(data.path)), redacted)


def column_of(dataset: Dataset, data: DataSettings, header: str) -> list[str]:
    """Return what the column `header` of the data's table says of each image in `dataset`."""
    if data.format not in ("table", "isic2018"):
        raise InputError(f"The format {short_name(data.format)} has no columns. Subgroups need a table.")
    reader = importlib.import_module(f"iff_fcu_app.data.readers.{data.format}")
    try:
        return list(reader.column_of(data, dataset, header))
    except InputError as error:  # its message quotes the table's other headers
        raise InputError(str(error), f"Its table has no column '{header}'.") from None


def read_dataset(data: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """Return the images as the reader of `data.format` lists them."""
    check_format(data)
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
