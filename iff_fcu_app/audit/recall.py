"""Finds the exported models that may hold what a request has removed."""

from collections.abc import Sequence

from iff_fcu_app.audit import basis
from iff_fcu_app.core.store.export_record import ExportRecord
from iff_fcu_app.core.store.request import Request
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline


def to_recall(run: RunFolder, timeline: Timeline, requests: Sequence[Request]) -> list[ExportRecord]:
    """Return the exports of `run` in which one of the served `requests` is met less well than it is today.

    Those that have been recalled are among them.
    """
    exports = run.exports()
    proofs = [(request, basis.of_latest_model(request, timeline)) for request in requests] if exports else []

    def is_outdated(export: ExportRecord, request: Request, proof: basis.Proof) -> bool:
        if proof.reason == basis.NEVER_TRAINED or export.requests.get(request.number) == "exact":
            return False
        return request.number not in export.requests or proof.basis == "exact"

    return [export for export in exports if any(is_outdated(export, *each) for each in proofs)]
