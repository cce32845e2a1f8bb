"""Names the one command that would settle an inconclusive audit."""

import shlex

from iff_fcu_app.audit import basis
from iff_fcu_app.audit.verdict import HEADLINE_CHECKS, OF_UTILITY, forgetting_shown, must_match_retrains
from iff_fcu_app.core.store.audit_record import Audit
from iff_fcu_app.core.store.request import Request
from iff_fcu_app.core.store.run_folder import RunFolder


def next_step(run: RunFolder, request: Request, folder: str) -> str | None:
    """Return the sentence with that command, or None unless the latest verdict on `request` is inconclusive.

    Args:
        run: The run folder.
        request: The served request.
        folder: How the command is to name the run folder.
    """
    record = request.record
    if not record.audit or record.audit.verdict != "inconclusive":
        return None
    folder = shlex.quote(folder)
    if _lacks_only_retrains(record.audit):
        site = f" --site {shlex.quote(request.leaving[0])}" if run.timeline().later_request(request) else ""
        return f"To settle it, compare with retrained models: `iff-fcu audit {folder}{site} --retrains 3`."

    retraining = basis.of_exact_method(run.manifest(), *basis.doubts_of_request(request, run.timeline()))
    if retraining.basis != "exact" or not basis.needs_retraining(request, run.timeline()):
        return (
            "This removal cannot be redone exactly. To settle it, take the removed images and any copies out "
            "of the data, and train a new model from new weights: `iff-fcu train CONF --out NEW`."
        )
    is_simple = record.classes or not (record.covered_by or record.further_parts or record.filings)
    if run.why_final(request) or not (is_simple and record.has_training_images):
        return f"To settle it, retrain: `iff-fcu unlearn {folder} --request {request.number}`."
    if record.classes:
        flags, selection = [f"--class {shlex.quote(name)}" for name in record.classes], ""
    else:
        names = [record.part.part.site] if record.part else request.leaving
        flags = [f"--site {shlex.quote(name)}" for name in names]
        # The record does not hold the patients' IDs.
        selection = ", with the same --patient, --images or --class as before" if record.part else ""
    command = f"iff-fcu unlearn {folder} {' '.join(flags)} --method retrain"
    return f"To settle it, redo the removal exactly: `{command}`{selection}."


def _lacks_only_retrains(audit: Audit) -> bool:
    """Return whether forgetting is shown, and the task or a loss of utility calls for retrains."""
    of_forgetting = [check for check in audit.checks if check.name not in OF_UTILITY]
    sites = {check.site for check in of_forgetting}
    shown = all(forgetting_shown([check for check in of_forgetting if check.site == site]) for site in sites)
    has_lost = any(
        check.primary and check.name in HEADLINE_CHECKS and check.finding == "outside-margin"
        for check in audit.checks
    )
    return bool(sites) and shown and (has_lost or must_match_retrains(audit.checks)) and audit.retrains < 2
