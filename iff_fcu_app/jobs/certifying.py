"""Issues a request's certificate, and corrects the dates that go into it."""

from datetime import date
from pathlib import Path

from iff_fcu_app.core.config import UnlearnSettings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.request import Filing, Request
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.planning.queries import start_of
from iff_fcu_app.jobs.purging import find_stale_files
from iff_fcu_app.report.certificate import certificate_of, choose_filing
from iff_fcu_app.report.certificate_page import write_certificate


def certify(run: RunFolder, number: int, reference: str | None, dates: UnlearnSettings, path: Path) -> None:
    """Write the certificate of a request. The caller must hold the run's lock, and have checked its chain.

    Args:
        run: The run folder.
        number: The number of any attempt at the request.
        reference: The reference of one request, if that attempt served several together.
        dates: Has any day of receipt, and any day for a retrain, which first go on record.
        path: The file to write.

    Raises:
        InputError: There is no such request, a day is not valid, or the current model is not the one on
            record.
    """
    attempt = run.request(number)
    attempts = [each for each in run.requests() if each.leaving == attempt.leaving]
    request = run.timeline().request_for(attempt.leaving) or attempts[-1]
    if mismatch := run.mismatch():
        raise InputError(mismatch)
    request = amend_dates(request, choose_filing(request, reference), dates)
    stale_files = [each for each in find_stale_files(run) if each.kind != "checkpoint"]
    # Files that only a later request has made stale are no concern of this one.
    leftovers = bool(stale_files) and all(served.record.purged for served in run.served())
    write_certificate(certificate_of(run, request, choose_filing(request, reference), leftovers), path)


def amend_dates(request: Request, filing: Filing | None, dates: UnlearnSettings) -> Request:
    """Put the `dates` that are given on the record of `request`, or of that one `filing` in it."""
    record = request.record
    changes: dict[str, object] = {}
    if received := start_of(dates.received):
        if record.served and received.date() > record.served.date():
            raise InputError(
                f"The request was served on {record.served:%Y-%m-%d}, so it was not received later."
            )
        filings = tuple(
            each.model_copy(update={"received": received}) if each == filing else each
            for each in record.filings
        )
        changes = {"filings": filings, "received": min([each.received for each in filings] or [received])}
    if dates.retrain_by:
        changes["retrain_by"] = date.fromisoformat(dates.retrain_by)
    if record.model_copy(update=changes) == record:
        return request
    days = {"received on": dates.received, "to be retrained by": dates.retrain_by}
    event = " and ".join(f"{words} {day}" for words, day in days.items() if day)
    return request.update_record(f"recorded as {event}", False, **changes)
