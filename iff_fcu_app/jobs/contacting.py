"""The jobs that real sites answer from their own records: a purge, and the listing of filed requests."""

from collections.abc import Mapping

from flwr.serverapp import Grid
from pydantic import ValidationError

from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.sites import Ticket, tickets_as_json, tickets_in
from iff_fcu_app.core.store.files import now, write_bytes
from iff_fcu_app.core.store.purge_record import PurgeRecord, Receipt
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.planning.purge_order import purge_order
from strategies.transport.site_records import ask_online_sites


def collect_receipts(grid: Grid, settings: Settings, run: RunFolder) -> None:
    """Have every online site of `run` delete what it holds of removed data, and record its receipt."""
    timeline = run.timeline()
    site_registry = timeline.site_registry()
    # A site that has left and has confirmed its purge is not troubled again.
    done = {r.site for purge in run.purges() for r in purge.receipts if r.site in purge.removed}
    configs: dict[str, Scalars] = {
        site: {"order": purge_order(run, site).model_dump_json()}
        for site in site_registry.sites
        if site not in done
    }
    answers, unreached = ask_online_sites(grid, settings, site_registry, "query.purge", configs)
    receipts = []
    for site in filter(answers.__contains__, configs):
        try:
            receipt = Receipt.model_validate_json(str(answers[site].get("receipt")))
            receipts.append(receipt.model_copy(update={"site": site}))
        except ValidationError:
            unreached[site] = f"The receipt of {site} cannot be read."
    run.add_purge(
        PurgeRecord(time=now(), removed=timeline.removed(), receipts=tuple(receipts), unreached=unreached)
    )


def collect_filed(grid: Grid, settings: Settings, run: RunFolder) -> None:
    """Ask the remaining sites of `run` for the requests that they have filed, and keep their tickets."""
    timeline = run.timeline()
    configs: dict[str, Scalars] = {site: {} for site in timeline.remaining()}
    answers, unreached = ask_online_sites(grid, settings, timeline.site_registry(), "query.filed", configs)
    for reason in unreached.values():
        events.note(f"Warning: {reason} Any request that it has filed stays unknown.")
    _keep(run, {site: tickets_in(str(answer["filed"])) for site, answer in answers.items()})


def note_filed(run: RunFolder, filed: Mapping[str, list[Ticket]]) -> None:
    """Keep the tickets that each site has `filed`, and tell the user of those that have not been served."""
    _keep(run, filed)
    for ticket in run.waiting_tickets():
        events.note(
            f"{ticket.site} has filed a request, received on {ticket.received}: '{ticket.reference}'."
        )


def _keep(run: RunFolder, filed: Mapping[str, list[Ticket]]) -> None:
    known = run.tickets()
    tickets = [ticket for ticket in known if ticket.site not in filed]
    tickets += [ticket.model_copy(update={"site": site}) for site, own in filed.items() for ticket in own]
    if tickets != known:
        write_bytes(run.filed, tickets_as_json(tickets).encode())
