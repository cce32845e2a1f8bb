"""What a real site does on its own machine: it inspects its data, files a request, and purges."""

import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import apply_overrides
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.events import Show
from iff_fcu_app.core.plugins import add_import_path
from iff_fcu_app.core.sites import Ticket
from iff_fcu_app.core.store.files import now
from iff_fcu_app.core.store.purge_record import Receipt
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.cache import CACHE_VARIABLE, CONTACT_SHEET
from iff_fcu_app.data.fingerprints import to_hex
from iff_fcu_app.data.selection import patients_on_record
from iff_fcu_app.data.site_purge import empty_cache
from iff_fcu_app.data.site_store import FiledRequest, LastJob, SiteStore
from iff_fcu_app.jobs.inspection import inspect_data
from iff_fcu_app.jobs.planning.queries import EMPTY_ID, without_ids
from iff_fcu_app.report.inspection import Inspection
from iff_fcu_app.runtime.activity_log import log_activity
from iff_fcu_app.runtime.deployment.folders import SiteConfig, read_site
from iff_fcu_app.runtime.environment import with_variables
from iff_fcu_app.runtime.node_config import PREPROCESSING


def inspect_site(folder: Path, overrides: Sequence[str], sheet: Path | None, show: Show) -> Inspection:
    """Describe the data of the site in `folder`, as its latest run reads it or as `overrides` say."""
    config = read_site(folder)
    jobs = [job for _, job in _runs(config)]
    data = jobs[-1].data.model_dump(by_alias=True) if jobs else {}
    data |= config.model_dump(include=PREPROCESSING, by_alias=True, exclude_none=True)
    settings = config.applied_to(apply_overrides({"data": data}, overrides))
    if settings.data.format == "digits":
        raise InputError(
            "No run has told the site the format of its data yet. Give it, as in --set data.format=table, or "
            "set data-format in node.toml."
        )
    add_import_path(config.code_path)
    config.state.mkdir(parents=True, exist_ok=True, mode=0o700)
    config.cache.mkdir(parents=True, exist_ok=True, mode=0o700)
    sheet = sheet or config.cache / CONTACT_SHEET
    # The data may still have an erased patient's files, which must not come back into the cache.
    with (
        tempfile.TemporaryDirectory(prefix="inspect-", dir=config.state) as scratch,
        with_variables({CACHE_VARIABLE: scratch}),
    ):
        return inspect_data(settings, sheet, show).model_copy(update={"cache": config.cache})


def file_request(folder: Path, patients: Sequence[str], reference: str, received: str) -> Ticket:
    """Record at the site in `folder` that `patients` are to be erased from every run that has had them.

    Args:
        folder: The site's folder of a kit.
        patients: The patients' IDs, of which only keyed fingerprints are kept.
        reference: The site's own reference for the request, which the operator will see.
        received: The day on which the site received the request, or nothing for today.

    Raises:
        InputError: An argument is not valid, or no run has had one of the patients.
    """
    config = read_site(folder)
    add_import_path(config.code_path)
    patients = [patient.strip() for patient in patients]
    if not patients or "" in patients:
        raise InputError(EMPTY_ID if patients else "Name the patient with --patient ID.")
    day = apply_overrides({"unlearn": {"received": received, "reference": reference}}, ()).unlearn.received
    name = secrets.token_hex(16)
    ticket = Ticket(
        id=name,
        site=config.site,
        reference=without_ids(reference.strip(), patients) or f"{config.site} {name[:8]}",
        received=day or now().date().isoformat(),
    )
    runs = [(store, job) for store, job in _runs(config) if job.site_registry.versions]
    if not runs:
        raise InputError(
            "The site has no run on record. If it has taken part in one, ask the operator to run `iff-fcu "
            "upgrade`."
        )
    found: dict[SiteStore, str] = {}
    unknown = set(patients)
    for store, job in runs:
        settings = config.applied_to(Settings(data=job.data))
        assignment = Assignment(
            settings.data, settings.sites, config.with_own_folder(job.site_registry), lambda *_: None
        )
        for patient in patients:
            with suppress(InputError):
                found[store] = found.get(store, "") + to_hex(
                    patients_on_record(assignment, config.site, [patient])
                )
                unknown.discard(patient)
    if unknown:
        raise InputError(f"No run has had the patient '{min(unknown)}' from this site. Check the spelling.")
    for store, fingerprints in found.items():
        store.file(FiledRequest(ticket=ticket, patients=fingerprints))
    log_activity(config.state, "filed a request", ticket=ticket.id, patients=len(patients), runs=len(found))
    return ticket


def purge_at_site(folder: Path, leave: bool) -> Receipt:
    """Delete all decoded images of the site in `folder` and, with `leave`, all it keeps of its runs."""
    config = read_site(folder, needs_data=False)
    images = freed = 0
    with with_variables({CACHE_VARIABLE: str(config.cache)}):
        runs = list(_runs(config))
        for cache in {config.cache, *(cache for store, _ in runs for cache in store.caches())}:
            counts = empty_cache(cache)
            images, freed = images + counts[0], freed + counts[1]
    for scratch in config.state.glob("inspect-*"):
        shutil.rmtree(scratch)
    if leave:
        shutil.rmtree(config.state / "runs", ignore_errors=True)
    log_activity(config.state, "purged", run=None, images=images, bytes=freed)
    return Receipt(site=config.site, time=now(), images=images, bytes=freed)


def _runs(config: SiteConfig) -> Iterator[tuple[SiteStore, LastJob]]:
    """Yield the store of each run that the site has been in, with its last job. The latest comes last."""
    for file in sorted(config.state.glob("runs/*/last-job.json"), key=lambda file: file.stat().st_mtime):
        store = SiteStore(file.parent)
        if job := store.last_job():
            yield store, job
