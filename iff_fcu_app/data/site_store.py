"""What a site keeps of one run outside its cache: its key, its assignments and the requests that it filed.

A real site has a folder for each run in its own state. A simulation has one in the run folder.
"""

import base64
import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

from pydantic import BaseModel

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.sites import Hex, SiteRegistry, Ticket
from iff_fcu_app.core.store.files import read_record, reading, write_bytes, write_record
from iff_fcu_app.data.assignment_table import AssignmentTable
from iff_fcu_app.data.cache import cache_folder

RESTORE = "Restore it from a copy."


class FiledRequest(BaseModel, frozen=True):
    """A request that a site has filed.

    Attributes:
        ticket: What the server is told.
        patients: The fingerprints of the patients' IDs.
    """

    ticket: Ticket
    patients: Hex


class LastJob(BaseModel, frozen=True):
    """What a real site last heard of a run, for the commands on its own machine.

    Attributes:
        data: The run's settings for the data, as they held at the site.
        site_registry: The site's view of the run.
    """

    data: DataSettings
    site_registry: SiteRegistry


class SiteStore:
    """The folder in which a site keeps what it must not forget about one run.

    Args:
        folder: Where the files lie.
    """

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self._caches = self.folder / "caches.txt"
        self._last_job = self.folder / "last-job.json"

    def key(self) -> bytes:
        """Return the key of a real site's fingerprints, which is made on first use."""
        file = self.folder / "key"
        if not file.exists():
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            write_bytes(file, secrets.token_bytes(32))
        return file.read_bytes()

    def table(self, version: str) -> AssignmentTable | None:
        """Return the assignment named `version`, or None if the folder lacks it."""
        file = self._table_file(version)
        if not file.exists():
            return None
        with reading(file, RESTORE):
            try:
                return AssignmentTable.from_bytes(file.read_bytes())
            except (BadZipFile, EOFError):
                raise ValueError from None  # `reading` reports the file as damaged

    def tables(self) -> Iterator[tuple[str, AssignmentTable]]:
        """Yield every stored version's name and assignment."""
        for file in sorted(self.folder.glob("*.npz")):
            if table := self.table(file.stem):
                yield file.stem, table

    def save(self, version: str, table: AssignmentTable) -> None:
        """Store `table` under the name `version`."""
        write_bytes(self._table_file(version), table.to_bytes())

    def caches(self) -> list[Path]:
        """Return this shell's cache, and every other that has held the run's images."""
        return list(dict.fromkeys([cache_folder(), *self._noted_caches()]))

    def note_cache(self) -> None:
        """Note that this process's cache holds the run's images, so that a purge from any shell finds it."""
        noted = self._noted_caches()
        if self.folder.is_dir() and cache_folder() not in noted:
            with suppress(PermissionError):  # someone who may only read the run is listing its images
                write_bytes(self._caches, b"".join(bytes(path) + b"\n" for path in [*noted, cache_folder()]))

    def filed(self) -> list[FiledRequest]:
        """Return the requests that the site has filed, oldest first."""
        requests = [read_record(file, FiledRequest) for file in self.folder.glob("filed/*.json")]
        return sorted(requests, key=lambda request: (request.ticket.received, request.ticket.id))

    def file(self, request: FiledRequest) -> None:
        """Store a `request`, of which the server learns in its next job."""
        write_record(self.folder / "filed" / f"{request.ticket.id}.json", request)

    def last_job(self) -> LastJob | None:
        """Return what a real site last heard of the run."""
        return read_record(self._last_job, LastJob) if self._last_job.exists() else None

    def note_job(self, job: LastJob) -> None:
        """Keep `job` as what the site last heard of the run."""
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_record(self._last_job, job)

    def _noted_caches(self) -> list[Path]:
        lines = self._caches.read_bytes().splitlines() if self._caches.exists() else []
        return [Path(os.fsdecode(line)) for line in lines]

    def _table_file(self, version: str) -> Path:
        return self.folder / f"{version}.npz"


def stored_table(site_registry: SiteRegistry | None) -> AssignmentTable | None:
    """Return the assignment that `site_registry` names for this machine's sites, if there is one.

    Raises:
        InputError: It is lost, and without it the site could not keep removed images out.
    """
    if not (site_registry and site_registry.versions):
        return None
    if site_registry.inline:
        return AssignmentTable.from_bytes(base64.b64decode(site_registry.inline))
    version = next(iter(site_registry.versions.values()))  # a machine's sites share one
    table = SiteStore(site_registry.folder).table(version)
    if table is None and any(part.ids or part.patients for part in site_registry.parts):
        raise InputError(
            f"The assignment {version}.npz is missing from {site_registry.folder}. Without it, removed "
            f"images cannot be told from the others. {RESTORE} A site that has none must leave whole, and "
            "join anew."
        )
    return table
