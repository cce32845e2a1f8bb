"""Finds the forget set that a request names by its patients, images, classes or share, at the site.

It searches the site's assignment as well as today's data, so the files and their rows may be gone already.
"""

import hashlib
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import (
    FILED,
    MAX_PART_IMAGES,
    ForgetSet,
    ForgetSetQuery,
    FoundSet,
    Share,
    SiteRecord,
    SiteRegistry,
)
from iff_fcu_app.data.acceptance import read_records
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.assignment_table import NONE, PRESENT, SUPPRESSED, AssignmentTable, Mask
from iff_fcu_app.data.cache import RECORD, record_of
from iff_fcu_app.data.dataset import SPLITS, TRAIN, Integers, Progress
from iff_fcu_app.data.files import without_image_suffix
from iff_fcu_app.data.fingerprints import (
    UNKNOWN,
    Fingerprints,
    ending_fingerprints,
    from_hex,
    is_among,
    keyed,
    normalised,
    patient_fingerprints,
    picture_fingerprints,
    target_fingerprints,
    to_hex,
)
from iff_fcu_app.data.look_alikes import look_alikes, patients_at
from iff_fcu_app.data.preparation import prepare
from iff_fcu_app.data.site_store import SiteStore


def find_forget_set(
    settings: Settings, site_registry: SiteRegistry, query: ForgetSetQuery, progress: Progress
) -> FoundSet:
    """Return the forget set that a request names. It is empty if all of those images have left already.

    Args:
        settings: The job's settings, which say where the data is.
        site_registry: The run's classes, sites and earlier forget sets.
        query: The site, and the patients, images and classes that leave it.
        progress: Is told how far the reading and the decoding have come.

    Raises:
        InputError: A name matches nothing or is ambiguous, or too many images would leave.
    """
    others = [name for name in site_registry.audited if name != query.site]
    assignment = Assignment(settings.data, settings.sites, site_registry.without(others), progress)
    if not assignment.is_stored:
        prepare(assignment, progress)  # which gives the draw its entries
    search = _Search(assignment, query.site, imported=bool(settings.model.checkpoint))
    patients = search.patients(query.patients)
    search.check_other_sites(patients, query.together_with)
    listed = search.of_images(query.images)
    named = (
        search.of_patients(patients)
        | search.of_classes(query.classes, settings.unlearn.accept_changed_data)
        | listed
    )
    named[assignment.entry_of[_random_share(assignment, query.site, query.share)]] = True
    chosen = search.leaving(named)
    search.check_size(chosen)

    table, entries = search.table, search.table.entries[chosen]
    erased = table.erased_patients([part for part in site_registry.parts if part.site == query.site])
    unaccepted = search.unaccepted_pictures(patients, listed)
    part = ForgetSet(
        name=query.name,
        site=query.site,
        ids=to_hex(entries["id"]),
        patients=to_hex(np.setdiff1d(patients, erased)),
        unaccepted=to_hex(unaccepted),
        unsplit=search.unsplit,
    )
    return FoundSet(
        part=part,
        record=search.record(chosen),
        pictures=to_hex(np.concatenate([entries["picture"], unaccepted])),
        covered_by=search.covered_by(named),
        look_alikes=_look_alikes(assignment, query.site, patients, erased),
        shares=tuple(search.share(search.of_patients(search.patients(names))) for names in query.filings),
        unverified=search.unverified,
        discarded=TRAIN in search.discarded(patients)["split"],
    )


def _look_alikes(
    assignment: Assignment, site: str, patients: Fingerprints, erased: Fingerprints
) -> tuple[str, ...]:
    """Return the IDs at `site` that look like those of the `patients`, and are neither named nor `erased`."""
    assert assignment.table
    found: list[str] = []
    for names in look_alikes(patients_at(assignment, site)) if len(patients) else ():
        fingerprints = keyed(assignment.table.key, map(normalised, names))
        is_named = is_among(fingerprints, patients)
        if is_named.any():
            found += np.array(names, object)[~is_named & ~is_among(fingerprints, erased)].tolist()
    return tuple(dict.fromkeys(found))


def patients_on_record(assignment: Assignment, site: str, patients: Sequence[str]) -> Fingerprints:
    """Return the fingerprints of the IDs of `patients`, or raise an InputError if `site` never had one."""
    return _Search(assignment, site, imported=False).patients(patients)


class _Search:
    """Searches one site's entries. Each mask is over all entries of the assignment.

    Args:
        assignment: Today's data, with its entries.
        site: The site's name.
        imported: Whether Origin was trained elsewhere.

    Attributes:
        table: The assignment's entries.
        unsplit: Whether any image may have been trained on, whatever its split is now.
        unverified: Whether an unknown patient has been named, who may have left before the assignment began.
    """

    def __init__(self, assignment: Assignment, site: str, imported: bool) -> None:
        assert assignment.table
        self._assignment, self._site = assignment, site
        self.table: AssignmentTable = assignment.table
        self.unsplit = site in self.table.header.redrawn or (imported and assignment.dataset.splits is None)
        self.unverified = False
        self._entries: NDArray[Any] = self.table.entries
        self._at_site = self.table.at([site])
        self._part_numbers = self.table.part_numbers(assignment.site_registry.parts)
        self._row_patients = patient_fingerprints(assignment.dataset, self.table.key)

    def patients(self, names: Sequence[str]) -> Fingerprints:
        """Return the fingerprints of the patients with these IDs, or of those behind these tickets."""
        assignment, dataset = self._assignment, self._assignment.dataset
        ids = [name for name in names if not name.startswith(FILED)]
        fingerprints = keyed(self.table.key, (normalised(dataset.group_key(name)) for name in ids))
        rows = np.union1d(assignment.rows_of(self._site), assignment.new if not dataset.sites else [])
        known = np.concatenate(
            [
                self._entries["patient"][self._at_site],
                self._row_patients[rows.astype(np.int64)],
                self._discarded_entries["patient"],
                self.table.erased_patients(
                    [p for p in assignment.site_registry.parts if p.site == self._site]
                ),
            ]
        )
        if ids and not known.any():
            raise InputError(
                "The run knows no patients or lesions. List the images instead, with --images FILE."
            )
        unknown = np.array(ids, object)[~is_among(fingerprints, known)].tolist()
        if unknown and self._site in self.table.header.redrawn:
            self.unverified = True
        else:
            self._refuse_unknown("patient", unknown)

        tickets = [name.removeprefix(FILED) for name in names if name.startswith(FILED)]
        store = SiteStore(assignment.site_registry.folder)
        filed = {request.ticket.id: request.patients for request in store.filed()} if tickets else {}
        self._refuse_unknown("filed request", [ticket for ticket in tickets if ticket not in filed])
        return np.concatenate([fingerprints, from_hex("".join(filed[ticket] for ticket in tickets))])

    def of_patients(self, patients: Fingerprints) -> Mask:
        """Return the entries that were accepted under one of the `patients`, or that stand under one now."""
        return self._at_site & self._of_patients_anywhere(patients)

    def check_other_sites(self, patients: Fingerprints, named_too: Sequence[str]) -> None:
        """Refuse `patients` who are also at generated sites, other than those `named_too`."""
        assignment = self._assignment
        if assignment.has_named_sites:
            return
        elsewhere = self._of_patients_anywhere(patients) & ~self.table.removed(assignment.site_registry)
        numbers = np.unique(self._entries["site"][elsewhere])
        holders = [self.table.header.sites[number] for number in numbers[numbers >= 0]]
        if others := [site for site in holders if site not in (self._site, *named_too)]:
            raise InputError(
                f"The patient also has images at {abridged(others)}, because data.keep-groups is false. Name "
                f"all of those sites, as in {' '.join(f'--site {site}' for site in holders)}."
            )

    def of_classes(self, classes: Sequence[str], accept_changes: bool) -> Mask:
        """Return the entries of these `classes`. `accept_changes` is that of `_of_annotated_classes`."""
        numbers = [self._assignment.classes.index(name) for name in classes]
        if self._assignment.dataset.annotations:
            return self._of_annotated_classes(classes, numbers, accept_changes)
        labels = self._entries["label"].astype(np.int64)
        rows = np.flatnonzero(self._assignment.entry_of != NONE)
        purged = rows[labels[self._assignment.entry_of[rows]] == NONE]
        labels[self._assignment.entry_of[purged]] = self._assignment.dataset.labels.codes[purged]
        held = labels[self._at_site]
        self._refuse_unknown(
            "image of the class", [n for n, c in zip(classes, numbers, strict=True) if c not in held]
        )
        return self._at_site & np.isin(labels, numbers)

    def _of_annotated_classes(self, classes: Sequence[str], numbers: list[int], accept_changes: bool) -> Mask:
        """Return the entries that have any of these `classes`, which have those `numbers`.

        The assignment does not tell an image's classes. So one counts as having them if its file or its
        annotation is no longer the one that was accepted, which is refused without `accept_changes`.
        """
        assignment = self._assignment
        if not classes:
            return np.full(len(self._entries), False)
        has_class = np.full((len(self._entries), len(numbers)), False)
        is_unknown = (
            self._at_site & (self._entries["content"] != UNKNOWN) & (self._entries["state"] != SUPPRESSED)
        )
        rows = assignment.rows[self._site]  # no removed image is opened
        results = (
            each
            for chunk in assignment.decoder.decode_all(assignment.dataset.samples(rows))
            for each in chunk
        )
        for entry, result in zip(assignment.entry_of[rows], results, strict=True):
            if isinstance(result, str) or result.target is None:
                continue
            has_class[entry] = assignment.task.classes_in(result.target[None])[0, numbers]
            record = np.array([record_of(result)], RECORD)
            is_unknown[entry] = (
                assignment.is_stored and target_fingerprints(record)[0] != self._entries["target"][entry]
            )
        has_left = (self._part_numbers != NONE) | self.table.left_out(assignment.site_registry)
        changed = np.sum(is_unknown & ~has_left & (self._entries["state"] == PRESENT))
        if changed and not accept_changes:
            raise InputError(
                f"{self._site} has deleted or altered {changed:,} of its images, so their classes are not "
                "known. Restore them, or remove them too with --set unlearn.accept-changed-data=true."
            )
        # Earlier requests matter only where this one would otherwise pass for exact, as never trained on.
        if has_class[self._entries["split"] == TRAIN].any():
            is_unknown &= ~has_left
        self._refuse_unknown(
            "image of the class",
            [
                name
                for name, found in zip(classes, has_class.T, strict=True)
                if not (found | is_unknown).any()
            ],
        )
        return np.asarray(has_class.any(axis=1) | is_unknown)

    def of_images(self, images: Sequence[str]) -> Mask:
        """Return the entries of the `images`, each of which is named by an ending of its path."""
        assignment = self._assignment
        named = np.full(len(self._entries), False)
        in_data = _rows_by_image(assignment, assignment.rows_of(self._site), images)
        without_row = np.setdiff1d(np.flatnonzero(self._at_site), assignment.entry_of)
        deleted: dict[int, list[int]] = defaultdict(list)
        for field in ("stem", "ending") if images else ():
            for entry, fingerprint in zip(
                without_row.tolist(), self._entries[field][without_row].tolist(), strict=True
            ):
                deleted[fingerprint].append(entry)
        unknown = []
        for image, rows in in_data.items():
            ending = _path_endings(image)[-1]
            steps = min(2, ending.count("/") + 1)
            # A name that was given without its suffix may have a point of its own.
            spellings = ending_fingerprints([ending, f"{ending}.suffix"], steps, self.table.key).tolist()
            gone = deleted[spellings[0]] or deleted[spellings[1]]
            is_ambiguous = len(set(self._entries["ending"][gone])) + bool(rows) > 1 and steps == 1
            if is_ambiguous:
                raise InputError(
                    f"'{image}' could be several files, some of them deleted. List it with its folders."
                )
            if not (rows or gone):
                unknown.append(image)
            entries = assignment.entry_of[rows]
            named[entries[entries != NONE]] = named[gone] = True
            # So do the pictures that the same path has shown before.
            named |= self._at_site & is_among(
                self._entries["place"], self._entries["place"][entries[entries != NONE]]
            )
        self._refuse_unknown("image", unknown)
        return named

    def leaving(self, named: Mask) -> Mask:
        """Return the `named` entries that have not left yet, with their copies, which teach the same."""
        chosen = named.copy()
        for field in ("content", "picture"):
            chosen |= self._at_site & is_among(self._entries[field], self._entries[field][named])
        leaving: Mask = chosen & (self._part_numbers == NONE)
        return leaving

    def discarded(self, patients: Fingerprints) -> NDArray[Any]:
        """Return the entries that the `patients` had only in further trainings that were discarded."""
        entries: NDArray[Any] = self._discarded_entries[
            is_among(self._discarded_entries["patient"], patients)
        ]
        return entries

    def unaccepted_pictures(self, patients: Fingerprints, listed: Mask) -> Fingerprints:
        """Return the pictures that no entry has, but that are of the `patients` or in the `listed` files."""
        assignment = self._assignment
        if not assignment.is_stored:
            return from_hex("")
        is_named = is_among(self._row_patients, patients)
        if assignment.has_named_sites:
            is_named &= assignment.site_of == assignment.names.index(self._site)
        is_named |= (assignment.entry_of != NONE) & (listed | self.of_patients(patients))[assignment.entry_of]
        records, _ = read_records(assignment, np.flatnonzero(is_named))
        today = picture_fingerprints(records, assignment.site_registry.run_id)
        pictures = np.setdiff1d(
            np.concatenate([today, self.discarded(patients)["picture"]]), [np.uint64(UNKNOWN)]
        )
        return np.setdiff1d(pictures, self._entries["picture"][self._at_site])

    @cached_property
    def _discarded_entries(self) -> NDArray[Any]:
        """The site's entries in the other stored versions of the assignment, whose files this one lacks."""
        found = [self._entries[:0]]
        for _, other in SiteStore(self._assignment.site_registry.folder).tables():
            entries = other.entries[other.at([self._site])]
            found.append(entries[~is_among(entries["content"], self._entries["content"][self._at_site])])
        entries = np.concatenate(found)
        return entries[entries["content"] != UNKNOWN] if self._assignment.is_stored else entries[:0]

    def covered_by(self, named: Mask) -> tuple[str, ...]:
        """Return the names of the earlier forget sets that hold some of the `named` entries."""
        parts = self._assignment.site_registry.parts
        return tuple(parts[number].name for number in np.unique(self._part_numbers[named]) if number != NONE)

    def record(self, chosen: Mask) -> SiteRecord:
        """Return the counts of the `chosen` entries."""
        entries = self._entries[chosen & (self._entries["state"] != SUPPRESSED)]
        readable = entries[entries["content"] != UNKNOWN]
        splits = np.full(len(readable), TRAIN) if self.unsplit else readable["split"]
        classes = len(self._assignment.classes)
        # A purge has erased the label of a copy that was left out.
        labels = readable["label"].clip(0)
        return SiteRecord(
            digest=hashlib.sha256(entries["id"].tobytes()).hexdigest(),
            counts={
                split: np.bincount(labels[splits == number], minlength=classes).tolist()
                for number, split in enumerate(SPLITS)
            },
            skipped=("",) * (len(entries) - len(readable)),
        )

    def share(self, named: Mask) -> Share:
        """Return what the `named` entries of one request amount to."""
        record = self.record(self.leaving(named))
        return Share(images=record.size, trained=record.train_size, covered_by=self.covered_by(named))

    def check_size(self, chosen: Mask) -> None:
        """Raise an InputError if the `chosen` entries are all of the site's training images, or too many."""
        entries, site_registry = self._entries, self._assignment.site_registry
        in_use = self._at_site & (entries["state"] == PRESENT)
        in_use &= (entries["content"] != UNKNOWN) & (self._part_numbers == NONE)
        training = in_use & (entries["split"] == TRAIN)
        if chosen[training if training.any() else in_use].all():
            kind = "training image" if training.any() else "image"
            raise InputError(
                f"That would leave {self._site} with no {kind}. To remove the whole site, give --site alone."
            )
        total = chosen.sum() + sum(part.size for part in site_registry.parts)
        if total > MAX_PART_IMAGES:
            raise InputError(
                f"That makes {total:,} images removed from sites that stay, over the limit of "
                f"{MAX_PART_IMAGES:,}. Remove the whole site, or train a new run without them."
            )

    def _of_patients_anywhere(self, patients: Fingerprints) -> Mask:
        found = is_among(self._entries["patient"], patients)
        entries = self._assignment.entry_of[is_among(self._row_patients, patients)]
        found[entries[entries != NONE]] = True
        return found

    def _refuse_unknown(self, kind: str, names: Sequence[str]) -> None:
        if names:
            listing = abridged([f"'{name}'" for name in names])
            raise InputError(f"{self._site} has no {kind} {listing}. Check the spelling and the site.")


def _random_share(assignment: Assignment, site: str, share: float) -> Integers:
    """Return the rows of a `share` of the groups that `site` trains on. `sites.seed` decides which."""
    rows = assignment.rows[site]
    rows = rows[assignment.split_of[rows] == TRAIN]
    groups = assignment.group_of[rows]
    _, first_rows = np.unique(groups, return_index=True)
    random = np.random.RandomState([assignment.sites.seed, zlib.crc32(site.encode()), 1])
    chosen = random.permutation(groups[np.sort(first_rows)])[: round(share * len(first_rows))]
    return np.compress(np.isin(groups, chosen), rows)


def _rows_by_image(
    assignment: Assignment, site_rows: Integers, images: Sequence[str]
) -> Mapping[str, list[int]]:
    """Return the rows of each of the `images` among `site_rows`.

    An image is named by any ending of its path that tells it from the others, with or without the suffix.
    """
    if not images:
        return {}
    dataset = assignment.dataset
    endings_of = {image: _path_endings(image) for image in images}
    depths = set()
    for endings in endings_of.values():
        depths |= {ending.count("/") + 1 for ending in endings}

    with_suffix, without_suffix = defaultdict(list), defaultdict(list)
    for row in site_rows.tolist():
        steps = normalised(str(dataset.sources[row])).split("/")
        for ending in {"/".join(steps[-depth:]) for depth in depths}:
            with_suffix[ending].append(row)
            without_suffix[without_image_suffix(ending)].append(row)

    found = {}
    for image, endings in endings_of.items():
        rows = _first_match(with_suffix, endings) or _first_match(without_suffix, endings)
        files = sorted({str(dataset.sources[row]) for row in rows})
        if len(files) > 1:
            start = f"'{image}' could be any of"
            remedy = "List it with its folders."
            raise InputError(
                f"{start} {abridged(files, 3)}. {remedy}", redacted=f"{start} {len(files)} files. {remedy}"
            )
        found[image] = rows
    return found


def _first_match(rows_by_ending: Mapping[str, list[int]], endings: Sequence[str]) -> list[int]:
    """Return the rows of the first of `endings` that has any."""
    for ending in endings:
        if ending in rows_by_ending:
            return rows_by_ending[ending]
    return []


def _path_endings(image: str) -> list[str]:
    """Return the endings of a path that a user may have meant by `image`, in order of preference."""
    path = os.path.normpath(os.path.expanduser(image.replace("\\", "/")))  # noqa: PTH111
    if path.startswith("/"):  # data.path has its links resolved, so try this path with them resolved too
        folder, name = os.path.split(path)
        return [normalised(path), normalised(f"{os.path.realpath(folder)}/{name}")]
    return [normalised(re.sub(r"^(\.\./)+", "", path))]
