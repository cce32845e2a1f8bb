"""Lays out a run's summary for the terminal. The HTML report borrows some of its cells and lines."""

import io
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from rich import box
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from iff_fcu_app.audit.losses import describe
from iff_fcu_app.audit.wording import BASES, SHORT_STATES, headline, rules_warning, title, verdict_word
from iff_fcu_app.core.errors import abridged, printable
from iff_fcu_app.core.score_names import score_names
from iff_fcu_app.core.store.audit_record import RULES, Check, Effect
from iff_fcu_app.report.summary import RequestStatus, Row, Summary, TrainingStatus

OF_CLASSES = ("accuracy_forgotten", "accuracy_retained")  # few requests have these, so a footnote gives them
MOST_LOSSES = 6
REMOVED_SUMS = {
    "deleted": "The sums of the removed data are deleted. Each request deletes them once it is served.",
    "stored": "Sums of the removed data are still stored. `iff-fcu purge` deletes them.",
}


def closing_table(summary: Summary) -> RenderableType:
    """Return what most commands end with: the table of scores in `summary`, and the verdict."""
    return Group(_loss_section(summary), _score_table(summary), _verdict_section(summary))


def audit_page(summary: Summary) -> RenderableType:
    """Return what `audit` prints: the table of scores in `summary`, every check, and the verdict."""
    table = plain_table("Check", "Before", "Now", "Band", "Margin", "Images", "Verdict")
    checks = summary.audit.checks if summary.audit else []
    for state, state_checks in groupby(checks, lambda check: check.state):
        table.add_section()
        table.add_row(Text(SHORT_STATES[state], style="bold"))
        for check in state_checks:
            name = f"{title(check)}*" if check.primary else title(check)
            table.add_row(Text(name), *check_cells(check), verdict_word(check))
    footnote = Text("* Decides the verdict. A trace in another check can only block a pass.", style="dim")
    return Group(_loss_section(summary), _score_table(summary), table, footnote, _verdict_section(summary))


def columns(summary: Summary) -> dict[str, str]:
    """Return the headings of the table of scores in `summary`, by the fields of `Row`."""
    names = score_names(summary.score_name)
    return {
        key: name.heading for key, name in names.items() if key in Row.model_fields and key not in OF_CLASSES
    }


def loss_heading(summary: Summary) -> str:
    """Return the sentence above the losses in `summary`."""
    return f"This request has cost {summary.score_name or 'sensitivity'}, beyond chance."


def loss_lines(losses: Sequence[Effect]) -> list[str]:
    """Return a sentence for each of the worst `losses`, and one that counts the others."""
    others = len(losses) - MOST_LOSSES
    return [
        *map(describe, losses[:MOST_LOSSES]),
        *([f"There are {others:,} smaller losses."] if others > 0 else []),
    ]


def _loss_section(summary: Summary) -> RenderableType:
    if not summary.losses:
        return Group()
    lines = [f"Warning: {loss_heading(summary)}", *(f"- {line}" for line in loss_lines(summary.losses))]
    return Text("\n".join(lines), style="bold")


def check_cells(check: Check) -> list[str]:
    """Return the table cells of `check`: its values before and after, its band, margin and images."""
    band = "-"
    if check.band:
        low, high = check.band
        band = f"±{high:.1f}" if low < 0 else f"{low:.1f}\N{EN DASH}{high:.1f}"
    images = f"{check.images:,}"
    if check.held_out:
        images += f"+{check.held_out:,}"
    return [f"{check.before:z.1f}", f"{check.candidate:z.1f}", band, _format_number(check.margin), images]


def score_cells(summary: Summary, row: Row) -> list[str]:
    """Return the table cells of a `row` of `summary`, one for each of its `columns`."""
    return [_format_number(getattr(row, key), signed=key == "deviation") for key in columns(summary)]


def _score_table(summary: Summary) -> RenderableType:
    """Return the table of scores, with its footnotes."""
    table = plain_table("Model", *(heading.replace(" ", "\n") for heading in columns(summary).values()))
    for row in summary.rows:
        name = f"{row.model}*" if row.role == "reference" else row.model
        table.add_row(Text(name), *score_cells(summary, row))
    return Group(table, Text("\n".join(_score_footnotes(summary)), style="dim"))


def _score_footnotes(summary: Summary) -> list[str]:
    test_images = "the central test set" if summary.central_test else "the test images"
    lines = [f"In %, on {test_images}; Error^r on the retained training images.", *class_lines(summary)]
    if summary.score_name:
        lines.insert(1, f"Each error is 100 minus the {summary.headline}.")
    if request := summary.shown:
        if summary.rows[-1].error_forget is not None:
            lines.append(f"Error^f is on {request.site}'s training images. Dev. is Error^f minus Retrain's.")
        if request.retrains:
            runs = "one run" if request.retrains == 1 else f"the mean of {request.retrains} runs"
            start = "from another seed" if summary.sums_bytes is None else "from new sums"
            lines.append(f"* The reference: {runs} without {request.site}, {start}.")
        earlier_requests = summary.requests[: summary.requests.index(request)]
        if any(earlier.state == "served" for earlier in earlier_requests):
            lines.append(
                "Origin is the model before this request. To check an earlier removal in today's model, run "
                "`iff-fcu audit --site NAME`."
            )
        if request.current and summary.audit and summary.audit.later_request:
            lines.append("The last row is today's model, which later requests have changed.")
    trained_since = [
        further for further in summary.further if further.finished and further.after == summary.forgotten
    ]
    if trained_since:
        lines.append(f"The last row's model has been trained further, to round {trained_since[-1].to_round}.")
    return lines + absences(summary)


def class_lines(summary: Summary) -> list[str]:
    """Return each model's score on the forgotten and on the retained classes, if classes have left."""
    lines = []
    for key in OF_CLASSES:
        values = [
            f"{row.model} {value:.1f}" for row in summary.rows if (value := getattr(row, key)) is not None
        ]
        if values:
            lines.append(f"{score_names(summary.score_name)[key].title}: {', '.join(values)}.")
    return lines


def absences(summary: Summary) -> list[str]:
    """Return a sentence for each site in `summary` that missed rounds of training, naming those rounds."""
    missed_rounds: dict[str, list[int]] = defaultdict(list)
    for training in (summary.training, *summary.further):
        for site, rounds in training.absent.items():
            missed_rounds[site] += rounds
    lines = []
    for site, rounds in missed_rounds.items():
        noun = "rounds" if len(rounds) > 1 else "round"
        lines.append(f"A quorum trained without {site} in {noun} {abridged(rounds)}.")
    return lines


def _verdict_section(summary: Summary) -> RenderableType:
    """Return the verdict with its reasons and limits, or else a hint that a removal is not yet audited."""
    audit = summary.audit
    if not audit:
        if summary.forgotten:
            return Group(Text("\nNot audited yet. Run `iff-fcu audit`."))
        return Group()
    bullets = Table.grid(padding=(0, 1))
    for line in audit.reasons:
        bullets.add_row("-", Text(line))
    for line in audit.limits:
        bullets.add_row("-", Text(line), style="dim")
    warnings = [text for text in (summary.warning, rules_warning(audit)) if text]
    sections: list[RenderableType] = [Text(f"\nWarning: {text}", style="bold") for text in warnings]
    if basis := summary.rows[-1].basis:
        sections.append(Text(f"\nBasis: {basis}. {BASES[basis]}"))
    verdict = f"Verdict: {audit.verdict}. {headline(audit, str(summary.forgotten))}"
    sections += [Text(verdict, style="bold"), bullets]
    return Group(*sections)


def locations(summary: Summary, show_stale_files: bool = False) -> str:
    """Return the paths of the report and the run folder in `summary`, as lines of text.

    The lines first give any next step, which as plain text is never wrapped and can be copied. With
    `show_stale_files`, they also say which files still hold a removed site.
    """
    text = "".join(f"{printable(line)}\n" for line in (summary.next_step, *things_to_do(summary)) if line)
    if show_stale_files and summary.leftovers:
        text += "These still hold a removed site. `iff-fcu purge` deletes them:\n"
        text += stale_file_lines(summary)
    elif show_stale_files and summary.forgotten:
        text += "No earlier model and no cache on this machine holds a removed site.\n"
    if show_stale_files:
        text += "".join(f"{printable(line)}\n" for line in _purge_lines(summary))
    if summary.report:
        text += f"Report: {summary.report}\n"
    return text + f"Run folder: {summary.run}"


def things_to_do(summary: Summary) -> list[str]:
    """Return a sentence for each thing in `summary` that waits for the operator."""
    lines = []
    if held := summary.held:
        lines.append(
            "A new model waits, and is not the current one. Its validation "
            f"{summary.score_name or 'macro-F1'} is {_format_number(held.score)}, against "
            f"{_format_number(held.score_before)} before. `iff-fcu approve` takes it, and `iff-fcu rollback` "
            "discards it."
        )
        lines += [f"In that model: {line}" for line in loss_lines(held.losses)]
    for export in summary.recall:
        lines.append(
            f"Recall export {export.number} ({export.described}), which may hold removed data. Once all its "
            f"copies are deleted, run `iff-fcu recall RUN --export {export.number}`."
        )
    for request in summary.requests:
        if request.retrain_by:
            due = "OVERDUE since" if request.overdue else "due by"
            lines.append(
                f"A retrain for request {request.number} is {due} {request.retrain_by}: "
                f"`iff-fcu unlearn RUN --request {request.number}`."
            )
    for ticket in summary.filed:
        lines.append(
            f"{ticket.site} has filed a request ('{ticket.reference}', received on {ticket.received}). "
            "`iff-fcu unlearn RUN --filed` serves it."
        )
    return lines


def _purge_lines(summary: Summary) -> list[str]:
    """Return the receipts of the latest purge, and the sites that have not confirmed one."""
    lines = []
    if purge := summary.purge:
        for receipt in purge.receipts:
            if receipt.site:
                lines.append(
                    f"Receipt from {receipt.site}, {receipt.time:%Y-%m-%d %H:%M} UTC: it has deleted "
                    f"{receipt.images:,} cached images, and holds nothing that has been removed."
                )
        lines += [f"Not reached: {site}. {reason}" for site, reason in purge.unreached.items()]
    if unconfirmed := list(
        dict.fromkeys(site for request in summary.requests for site in request.unconfirmed)
    ):
        lines.append(
            f"Removed images may still lie at {abridged(unconfirmed, 30)}. Repeat `iff-fcu purge` once the "
            "site is online, or have it run `iff-fcu purge` on its own folder."
        )
    return lines


def stale_file_lines(summary: Summary) -> str:
    """Return a line for each stale file in `summary`. It is plain text, so that no path is wrapped."""
    kinds = {
        "model": "an earlier model",
        "sums": "removed sums",
        "log": "logs, which can name files",
        "cache": "in the cache",
        "checkpoint": "yours to delete",
    }
    return "".join(
        f"  {printable(str(file.path))} ({kinds[file.kind]}, {decimal(file.bytes)})\n"
        for file in summary.leftovers
    )


def purge_warning(summary: Summary) -> str:
    """Return what `purge` shows before it asks: the stale files in `summary`, and what is lost with them."""
    verdict = (
        f"The latest verdict is '{summary.audit.verdict}'." if summary.audit else "It is not audited yet."
    )
    return (
        f"These still hold a removed site:\n{stale_file_lines(summary)}"
        "Without them, no request can be redone, "
        f"and nothing more can be measured on {summary.forgotten}'s images. {verdict}"
    )


def status_page(summary: Summary) -> RenderableType:
    """Return what `status` prints of `summary`: the run's jobs, its sites, and any scores and verdict."""
    sites = plain_table("Site", "Train", "Validation", "Test", "")
    for site in summary.sites:
        counts = [f"{count:,}" for count in (site.train, site.validation, site.test)]
        sites.add_row(Text(site.name), *counts, "removed" if site.removed else "")
    sections: list[RenderableType] = [Text("\n".join(_status_lines(summary))), sites]
    if summary.rows:
        sections.append(closing_table(summary))
    return Group(*sections)


def _status_lines(summary: Summary) -> list[str]:
    """Describe the training, each request and each further training."""
    imported = summary.training.finished and not summary.training.rounds
    state = "done elsewhere" if imported else _describe_progress(summary.training, summary.busy)
    lines = [f"Training: {state}"]
    if summary.history_bytes:
        lines.append(f"History of the sites' updates: {decimal(summary.history_bytes)}")
    if summary.sums_bytes is not None:
        lines.append(f"The backbone is frozen. The sites' sums: {decimal(summary.sums_bytes)}")
    if summary.removed_sums:
        lines.append(REMOVED_SUMS[summary.removed_sums])
    for request in summary.requests:
        lines += _request_lines(request, summary.busy)
    for further in summary.further:
        after = f", after the removal of {further.after}" if further.after else ""
        state = "waits for approval" if further.held else _describe_progress(further, summary.busy)
        lines.append(f"Further training to round {further.to_round}{after}: {state}")
        if further.joined:
            lines.append(f"  Joined: {abridged(further.joined, 30)}.")
        if further.changed:
            lines.append(f"  With new or changed data at {abridged(further.changed, 30)}.")
    if not summary.rows:  # otherwise the table's footnotes name the absences
        lines += absences(summary)
    if skipped := sum(site.skipped for site in summary.sites):
        lines.append(
            f"Unreadable images that were skipped: {skipped:,}. manifest.json or the site's log names them."
        )
    if summary.busy:
        lines.append("A job is working in this folder.")
    return lines


def verdict_of(request: RequestStatus) -> str:
    """Return the verdict on `request`, with what keeps it from being today's verdict on the current model."""
    remarks = []
    if request.verdict and request.state == "served" and not request.current:
        remarks.append("in an earlier model")
    if request.rules and request.rules < RULES:
        remarks.append(f"by version {request.rules} of the rules")
    return " ".join([request.verdict or "-", *remarks])


def _request_lines(request: RequestStatus, busy: bool) -> list[str]:
    """Describe one `request` in a line, with its details indented below."""
    state = _describe_progress(request, busy) if request.state == "open" else request.state
    if request.finished:
        state += f", {request.basis}"
    if request.verdict:
        state += f", {verdict_of(request)}"
    if request.purged:
        state += ", purged"
    when = f"{request.received:%Y-%m-%d %H:%M} UTC"
    lines = [f"Request {request.number}. Removal of {request.site} by {request.method}, {when}: {state}"]
    if request.choice:
        lines.append(f"  Chosen by auto. {request.choice}")
    if request.part:
        lines.append(f"  That is {request.part}.{'' if request.classes else ' No other image leaves.'}")
    if request.reference:
        lines.append(f"  Reference: {printable(request.reference)}")
    if request.collapse:
        insisted = " The operator insisted." if request.finished else ""
        lines.append(f"  {request.collapse}{insisted}")
    if request.copies:
        lines.append(f"  Copies of its images were at {abridged(request.copies)}.")
    if request.changed:
        lines.append(f"  The data had changed since the training at {abridged(request.changed)}.")
    return lines


def as_text(summary: Summary) -> str:
    """Return the closing table and the paths of `summary` as a string, for output that is no terminal."""
    text = io.StringIO()
    Console(file=text, width=100).print(closing_table(summary))
    return f"{text.getvalue()}{locations(summary)}"


def plain_table(first: str, *others: str) -> Table:
    """Return an empty table with a left-aligned column headed `first`, and right-aligned `others`."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(Text(first), overflow="fold")
    for header in others:
        table.add_column(Text(header), justify="right", overflow="fold")
    return table


def _format_number(value: float | None, signed: bool = False) -> str:
    if value is None:
        return "-"
    return f"{value:+.1f}" if signed else f"{value:.1f}"


def _describe_progress(status: TrainingStatus, busy: bool) -> str:
    """Say how far a job has come. An unfinished job counts as running if the run folder is `busy`."""
    if status.finished:
        return "finished"
    where = f"after round {status.rounds_done} of {status.rounds}"
    if busy:
        return f"running, {where}"
    return f"stopped {where}. To resume, repeat the command on this folder."
