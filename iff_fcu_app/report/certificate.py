"""Gathers what the certificate of one request says. It tells of no other request, and names no patient."""

from dataclasses import dataclass
from datetime import date, datetime
from typing import Literal

from iff_fcu_app.audit import basis
from iff_fcu_app.audit.recall import to_recall
from iff_fcu_app.audit.verdict import OF_UTILITY
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.store.audit_record import RULES, Audit
from iff_fcu_app.core.store.export_record import ExportRecord
from iff_fcu_app.core.store.purge_record import Receipt
from iff_fcu_app.core.store.request import Filing, Request
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline

# How the images stand to the current model. The first two are kinds of an exact removal.
Standing = Literal["never trained on", "exact", "approximate", "not served"]
Answer = Literal["yes", "partly", "uncertain", "no"]


@dataclass(frozen=True)
class Certificate:
    """The facts of one request, as they stand today.

    Attributes:
        number: The request's number.
        reference: Its reference.
        sites: The sites that held its images.
        whole_sites: Whether all of those sites' images were to leave.
        images: The number of images, or None if they had all left before.
        standing: How the images stand to the current model.
        doubt: Why a removal that looks exact is not, if that is the case.
        received: When the request was received.
        served: When the model without the images became the current one.
        retrain_by: The day by which a retrain is due.
        purged: When the server deleted its earlier models.
        leftovers: Whether the server's machine still has files that hold the images.
        receipts: The receipts of the sites that held the images.
        unconfirmed: The machines that may hold them, and have given no receipt.
        exports: The exported models that may hold the images.
        look_alikes: Whether their site has other patients whose IDs look like the named ones.
        copies: The number of other sites that had copies of the images.
        screened: Whether the images are recognised if they come back.
        audit: The audit that speaks for the images, if there is one.
        audit_is_current: Whether that audit is of the current model, by today's rules.
        model: The SHA-256 of the current model.
        earlier_models: Each earlier model's SHA-256, with the time at which it became the current one.
        imported: Whether the first model was trained elsewhere.
        upgraded: When the run's chain began, if the request is older than that.
        deployed: Whether the sites are real machines.
        last_link: The SHA-256 of the last link in the run's chain.
    """

    number: int
    reference: str
    sites: list[str]
    whole_sites: bool
    images: int | None
    standing: Standing
    doubt: str
    received: datetime
    served: datetime | None
    retrain_by: date | None
    purged: datetime | None
    leftovers: bool
    receipts: list[Receipt]
    unconfirmed: list[str]
    exports: list[ExportRecord]
    look_alikes: bool
    copies: int
    screened: bool
    audit: Audit | None
    audit_is_current: bool
    model: str
    earlier_models: dict[str, datetime | None]
    imported: bool
    upgraded: datetime | None
    deployed: bool
    last_link: str

    @property
    def is_deleted(self) -> bool:
        """Whether every machine has deleted the files that held the images."""
        are_recalled = all(export.recalled for export in self.exports)
        return bool(self.purged and not self.leftovers and not self.unconfirmed and are_recalled)

    @property
    def found_a_trace(self) -> bool:
        """Whether an audit has found a trace, which no exact removal has overtaken."""
        return self.standing == "approximate" and bool(self.audit and self.audit.verdict == "residue")

    @property
    def tried(self) -> set[str]:
        """The names of the checks that the audit has made on the images."""
        return (
            {check.name for check in self.audit.checks if check.name not in OF_UTILITY}
            if self.audit
            else set()
        )

    @property
    def answer(self) -> Answer:
        """Whether the data is gone."""
        if self.standing == "not served" or self.found_a_trace:
            return "no"
        if self.standing == "approximate":
            return "uncertain"
        return "yes" if self.is_deleted else "partly"


def choose_filing(request: Request, reference: str | None) -> Filing | None:
    """Return the single request with this `reference` among those that `request` has served together.

    Raises:
        InputError: There are several and none is named, or none has that reference.
    """
    record = request.record
    matching = [filing for filing in record.filings if reference in (None, filing.reference, *filing.tickets)]
    if len(matching) == 1 or (not record.filings and reference in (None, record.reference)):
        return matching[0] if matching else None
    references = [filing.reference for filing in record.filings] or [record.reference]
    choices = [
        each.tickets[0] if each.tickets and references.count(each.reference) > 1 else each.reference
        for each in record.filings
    ]
    raise InputError(
        f"A certificate is for one request. Choose it among those of number {request.number} with "
        "--reference: " + abridged([f"'{each}'" for each in choices or references], 30)
    )


def certificate_of(run: RunFolder, request: Request, filing: Filing | None, leftovers: bool) -> Certificate:
    """Return the facts of a request.

    Args:
        run: The run folder, which must have a chain.
        request: The request's served attempt or, if it has none, its last one.
        filing: The single request that is meant, if several were served together.
        leftovers: Whether this machine still has files that hold something removed.
    """
    record, timeline = request.record, run.timeline()
    before = timeline.before(request.leaving)
    sites = (
        list(filing.sites)
        if filing
        else list(dict.fromkeys(record.hosts.get(name, name) for name in request.leaving))
    )
    covering = before.covering(filing.covered_by if filing else record.covered_by)
    known = timeline.trained_on() | {each.part.name: each.removed for each in record.parts}
    images = filing.images if filing else sum(known[name].size for name in request.leaving)
    proof = _proof(request, filing, timeline) if record.served else None
    # The audits that can speak for the images. Any trace that one of them has found counts.
    audited = (
        [each for each in [request] * bool(images) + covering if each.record.audit] if record.served else []
    )
    worst = max(audited, key=lambda each: each.audits[-1].verdict == "residue", default=None)
    purges = run.purges_of(request)
    others = [
        site for site in run.unconfirmed(request) if site not in sites and site not in record.hosts.values()
    ]
    unconfirmed = [site for each in (request, *covering) for site in run.unconfirmed(each) if site in sites]
    receipts = {
        each.site: each for purge in reversed(purges) for each in purge.receipts if each.site in sites
    }
    # A purge from before a later retraining has kept the approximate model, which was current then.
    leftovers = leftovers or not basis.made_exact_by(request, timeline).record.purged
    links = run.chain.links()
    upgraded = timeline.manifest.upgraded
    return Certificate(
        number=request.number,
        reference=filing.reference if filing else record.reference,
        sites=sites,
        whole_sites=not (record.parts or record.classes),
        images=images or None,
        standing=_standing(proof),
        doubt=proof.reason if proof and proof.basis != "exact" else "",
        received=filing.received if filing else record.received,
        served=record.served,
        retrain_by=record.retrain_by if record.served and basis.needs_retraining(request, timeline) else None,
        purged=record.purged,
        leftovers=leftovers,
        receipts=list(receipts.values()),
        unconfirmed=[*dict.fromkeys(unconfirmed), *["another machine"] * bool(others)],
        exports=to_recall(run, timeline, [request, *covering])
        if _standing(proof) in ("exact", "approximate")
        else [],
        look_alikes=any(each.look_alikes for each in record.parts if each.part.site in sites),
        copies=len(record.copies),
        screened=record.screened,
        audit=worst.record.audit if worst else None,
        audit_is_current=bool(
            worst and timeline.has_current_audit(worst) and worst.audits[-1].rules == RULES
        ),
        model=links[-1].model_after or "",
        earlier_models=_earlier_models(run, request),
        imported=bool(timeline.manifest.checkpoint_digest),
        upgraded=upgraded if upgraded and record.served and record.served < upgraded else None,
        deployed=run.is_deployed,
        last_link=run.chain.last_digest(),
    )


def _proof(request: Request, filing: Filing | None, timeline: Timeline) -> basis.Proof:
    """Return what is proven about the images of `filing`, or of all of `request`, in the current model."""
    record, before = request.record, timeline.before(request.leaving)
    whole = basis.of_latest_model(request, timeline)
    trained = filing.trained if filing else any(each.may_be_trained_on for each in record.parts)
    # A solved head owes its temperature to held-out images, and a class may have been in earlier removals.
    if trained or not record.parts or record.classes or record.settings.model.freeze:
        return whole
    if any(each.unverified for each in record.parts):
        return whole
    covered_by = filing.covered_by if filing else record.covered_by
    held_out = bool(filing.images if filing else any(each.removed.size for each in record.parts))
    own = basis.of_untrained(record, before, covered_by, held_out)
    return basis.of_latest_model(request, timeline, own) if own.basis == "exact" else whole


def _standing(proof: basis.Proof | None) -> Standing:
    if proof is None:
        return "not served"
    return "never trained on" if proof.reason == basis.NEVER_TRAINED else proof.basis


def _earlier_models(run: RunFolder, request: Request) -> dict[str, datetime | None]:
    """Return the models that were current before `request` became exact or, failing that, was served."""
    timeline = run.timeline()
    models: dict[str, datetime | None] = {}
    upgraded = timeline.manifest.upgraded
    for earlier in run.requests()[: request.number]:  # format 1 has only these hashes
        if upgraded and earlier.record.served and earlier.record.served < upgraded:
            models.setdefault(earlier.record.model_before, None)
            if earlier.number < request.number and earlier.record.model_after:
                models[earlier.record.model_after] = earlier.record.served
    # Until a retraining has made the removal exact, later models may hold the images too.
    last = basis.made_exact_by(request, timeline)
    if not (upgraded and last.record.served and last.record.served < upgraded):
        for link in run.chain.links():
            if link.event == f"request {last.number} served":
                break
            if link.model_after and link.model_after != link.model_before:
                models.setdefault(link.model_after, None if link.previous is None else link.time)
    return models
