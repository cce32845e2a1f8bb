"""Fills each site's cache, and tells what was found on the way."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.config import DataSettings, SiteSettings
from iff_fcu_app.core.errors import InputError, abridged, printable
from iff_fcu_app.core.sites import Roster, SiteRecord
from iff_fcu_app.data.assignment import Layout
from iff_fcu_app.data.cache import DECODER_VERSION, Entry, check_room, keys_of
from iff_fcu_app.data.cache_index import sign
from iff_fcu_app.data.dataset import SPLITS, Integers, Progress
from iff_fcu_app.data.duplicates import Copies, find_copies
from iff_fcu_app.data.fingerprints import content_prints, prints_of
from iff_fcu_app.data.public import decode_public
from iff_fcu_app.data.sites import PreparedSites, site_digest


@dataclass(frozen=True)
class Preparation:
    layout: Layout
    sites: PreparedSites
    rows: dict[str, Integers]  # each site's readable images
    copies: Copies
    unreadable: dict[int, str]  # by row
    repaired: int

    def notes(self) -> list[str]:
        repair = f"Repaired, being signed data marked unsigned: {self.repaired:,} of the slices."
        return [repair] if self.repaired else []

    def usable(self) -> list[str]:
        """Refuse data that cannot be trained on. Otherwise return what the user should be told."""
        faults = [f"{self.layout.dataset.describe(r)}: {why}" for r, why in sorted(self.unreadable.items())]
        listing = abridged(faults, 50, "\n  ")
        if listing and not self.layout.data.skip_unreadable:
            raise InputError(
                f"Cannot read {len(faults):,} of the images. Restore them or, for a new run, leave them out "
                f"with --set data.skip-unreadable=true:\n  {listing}"
            )
        self.layout.check_sizes(self.rows)
        return self.notes() + ([f"Skipped, being unreadable:\n  {listing}"] if listing else [])


def prepare_sites(
    data: DataSettings,
    sites: SiteSettings,
    roster: Roster | None,
    progress: Progress,
    check: Callable[[Layout], None] = lambda layout: None,
) -> tuple[PreparedSites, list[str]]:
    """A job's sites, and what the user should be told. `check` comes before any decoding."""

    def attempt(roster: Roster | None) -> tuple[PreparedSites, list[str]]:
        layout = Layout(data, sites, roster, progress)
        check(layout)
        preparation = prepare(layout, progress)
        return preparation.sites, layout.notes() + preparation.usable()

    try:
        return attempt(roster)
    except InputError:
        if not (roster and roster.audited):
            raise
    # A removed site may have deleted its data. If the fault is another's, it is raised again.
    prepared, absent = attempt(roster.without(roster.audited)), set(roster.audited)
    for name in roster.audited if len(absent) > 1 else ():
        with suppress(InputError):
            prepared = attempt(roster.without(absent - {name}))
            absent.remove(name)
    return prepared


def prepare(layout: Layout, progress: Progress) -> Preparation:
    """Decode what the cache lacks. Unreadable images are left out, and returned."""
    data, dataset = layout.data, layout.dataset
    entries = {name: Entry(_entry_name(layout, name), data.image_size) for name in layout.rows}
    sources = {name: [dataset.sources[row] for row in rows] for name, rows in layout.rows.items()}
    keys = {name: keys_of(each) for name, each in sources.items()}
    done, total = 0, sum(len(entry.missing(keys[name])) for name, entry in entries.items())
    check_room(total * 3 * data.image_size**2)

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress("Decoding images", done, max(done, total))

    unreadable, kept, cached, records = dict[int, str](), {}, {}, {}
    for name, entry in entries.items():
        rows = layout.rows[name]
        with entry.held():
            faults = entry.fill(sources[name], keys[name], data.dicom, advance)
            kept[name], cached[name] = np.delete(rows, list(faults)), entry.records()
            _refuse_returns(layout, name, kept[name], cached[name])
            dataset.labels.codes[kept[name]].tofile(entry.labels)
            records[name] = _record(layout, kept[name], cached[name], rows[list(faults)])
            sign(entry, records[name].digest)
        unreadable |= {int(rows[position]): fault for position, fault in faults.items()}

    public = [dataset.sources[row] for row in layout.public.tolist()]
    faults = decode_public(public, data, advance)[1] if public else {}
    unreadable |= {int(layout.public[position]): fault for position, fault in faults.items()}

    copies = find_copies(kept, {name: each["picture"] for name, each in cached.items()}, layout.split_of)
    sites = PreparedSites(
        classes=layout.classes,
        image_size=data.image_size,
        names=layout.names,
        parts=layout.parts,
        records={n: r.model_copy(update={"copies": copies.by_site.get(n, {})}) for n, r in records.items()},
        entries={name: entry.name for name, entry in entries.items()},
    )
    repaired = sum(record.repaired for record in records.values())
    return Preparation(layout, sites, kept, copies, unreadable, repaired)


def _refuse_returns(layout: Layout, site: str, rows: Integers, cached: NDArray[Any]) -> None:
    for part in (part for part in layout.parts if part.site == site):
        if len(back := rows[np.isin(content_prints(cached), prints_of(part)[1])]):
            listing = abridged([layout.dataset.describe(row) for row in back], separator="\n  ")
            raise InputError(
                f"Images that were removed as {part.name} are back, under other paths. "
                f"Take them out of the data:\n  {listing}"
            )


def _record(layout: Layout, rows: Integers, cached: NDArray[Any], skipped: Integers) -> SiteRecord:
    labels, splits = layout.dataset.labels.codes[rows], layout.split_of[rows]
    counts = {
        split: np.bincount(labels[splits == position], minlength=len(layout.classes)).tolist()
        for position, split in enumerate(SPLITS)
    }
    return SiteRecord(
        digest=site_digest(cached, labels, [sum(each) for each in counts.values()]),
        counts=counts,
        skipped=tuple(printable(str(layout.dataset.sources[row])) for row in skipped),
        repaired=int(cached["repaired"].sum()),
    )


def _entry_name(layout: Layout, site: str) -> str:
    data = layout.data.model_dump(exclude={"skip_unreadable"})
    # Other runs may share the site's entry, and still use the images that this one has removed.
    parts = [part.images for part in layout.parts if site in (part.site, part.name)]
    return hashlib.sha256(ascii([DECODER_VERSION, data, layout.sites, site, *parts]).encode()).hexdigest()[
        :32
    ]
