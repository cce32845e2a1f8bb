"""A run's summary for the terminal."""

import io
from collections import defaultdict
from itertools import groupby

from rich import box
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from iff_fcu_app.audit.wording import HEADLINES, NO_PROOF, SHORT_STATES, title, verdict_word
from iff_fcu_app.core.errors import abridged, printable
from iff_fcu_app.core.score_names import SCORE_NAMES
from iff_fcu_app.core.store.audit_record import Check
from iff_fcu_app.report.summary import Row, Summary, TrainingStatus

COLUMNS = {key: name.heading for key, name in SCORE_NAMES.items() if key in Row.model_fields}


def closing_table(summary: Summary) -> RenderableType:
    return Group(_scores(summary), _verdict(summary))


def audit_page(summary: Summary) -> RenderableType:
    """The closing table, with every check."""
    table = plain_table("Check", "Before", "Now", "Band", "Margin", "Images", "Verdict")
    checks = summary.audit.checks if summary.audit else []
    for state, group in groupby(checks, lambda check: check.state):
        table.add_section()
        table.add_row(Text(SHORT_STATES[state], style="bold"))
        for check in group:
            table.add_row(Text(title(check) + "*" * check.primary), *check_cells(check), verdict_word(check))
    return Group(_scores(summary), table, Text("* Decides the verdict.", style="dim"), _verdict(summary))


def check_cells(check: Check) -> list[str]:
    band = "{:.1f}\N{EN DASH}{:.1f}".format(*check.band) if check.band else "-"
    images = f"{check.images:,}" + (f"+{check.held_out:,}" if check.held_out else "")
    return [f"{check.before:.1f}", f"{check.candidate:.1f}", band, _number(check.margin), images]


def score_cells(row: Row) -> list[str]:
    return [_number(getattr(row, key), signed=key == "deviation") for key in COLUMNS]


def _scores(summary: Summary) -> RenderableType:
    table = plain_table("Model", *(heading.replace(" ", "\n") for heading in COLUMNS.values()))
    for row in summary.rows:
        table.add_row(Text(row.model + ("*" if row.role == "reference" else "")), *score_cells(row))
    lines = ["In %, on the test images; Error^r on the retained training images."]
    if request := summary.shown:
        if summary.rows[-1].error_forget is not None:
            lines.append(f"Error^f is on {request.site}'s training images. Dev. is Error^f minus Retrain's.")
        if request.retrains:
            runs = "one run" if request.retrains == 1 else f"the mean of {request.retrains} runs"
            lines.append(f"* The reference: {runs} without {request.site}, from another seed.")
        earlier = summary.requests[: summary.requests.index(request)]
        if any(each.state == "served" for each in earlier):
            lines.append("Origin is the model before this request. Earlier removals hold in every row.")
    if ends := [
        each.to_round for each in summary.further if each.finished and each.after == summary.forgotten
    ]:
        lines.append(f"The last row's model has been trained further, to round {ends[-1]}.")
    return Group(table, Text("\n".join([*lines, *absences(summary)]), style="dim"))


def absences(summary: Summary) -> list[str]:
    missed = defaultdict[str, list[int]](list)
    for checkpoint in (summary.training, *summary.further):
        for site, rounds in checkpoint.absent.items():
            missed[site] += rounds
    return [
        f"A quorum trained without {site} in round{'s' * (len(rounds) > 1)} {abridged(rounds)}."
        for site, rounds in missed.items()
    ]


def _verdict(summary: Summary) -> RenderableType:
    if not (audit := summary.audit):
        return Group(*([Text("\nNot audited yet. Run `iff-fcu audit`.")] if summary.forgotten else []))
    headline = HEADLINES[audit.verdict].format(site=summary.forgotten)
    points = Table.grid(padding=(0, 1))
    for line in audit.reasons:
        points.add_row("-", Text(line))
    for line in [*audit.limits, NO_PROOF]:
        points.add_row("-", Text(line), style="dim")
    warning = [Text(f"\nWarning: {summary.warning}", style="bold")] if summary.warning else []
    return Group(*warning, Text(f"\nVerdict: {audit.verdict}. {headline}", style="bold"), points)


def locations(summary: Summary, show_stale_files: bool = False) -> str:
    text = ""
    if show_stale_files and summary.leftovers:
        text = "These still hold a removed site. `iff-fcu purge` deletes them:\n"
        text += stale_file_lines(summary)
    elif show_stale_files and summary.forgotten:
        text = "No earlier model and no cache holds a removed site.\n"
    return text + (f"Report: {summary.report}\n" if summary.report else "") + f"Run folder: {summary.run}"


def stale_file_lines(summary: Summary) -> str:
    """Plain lines, so that no path is wrapped."""
    kinds = {"model": "an earlier model", "cache": "in the cache", "checkpoint": "yours to delete"}
    return "".join(
        f"  {printable(str(each.path))} ({kinds[each.kind]}, {decimal(each.bytes)})\n"
        for each in summary.leftovers
    )


def purge_warning(summary: Summary) -> str:
    verdict = (
        f"The latest verdict is '{summary.audit.verdict}'." if summary.audit else "It is not audited yet."
    )
    return (
        f"These still hold a removed site:\n{stale_file_lines(summary)}"
        "Without them, no request can be redone, "
        f"and nothing more can be measured on {summary.forgotten}'s images. {verdict}"
    )


def status_page(summary: Summary) -> RenderableType:
    imported = summary.training.finished and not summary.training.rounds
    lines = [f"Training: {'done elsewhere' if imported else _state(summary.training, summary.busy)}"]
    if summary.history_bytes:
        lines.append(f"History of the sites' updates: {decimal(summary.history_bytes)}")
    for request in summary.requests:
        state = _state(request, summary.busy) if request.state == "open" else request.state
        state += f", {request.verdict}" * bool(request.verdict) + ", purged" * request.purged
        lines.append(
            f"Removal of {request.site} by {request.method}, {request.received:%Y-%m-%d %H:%M} UTC: {state}"
        )
        if request.choice:
            lines.append(f"  Chosen by auto. {request.choice}")
        if request.part:
            lines.append(f"  That is {request.part}. The site stays.")
        if request.reference:
            lines.append(f"  Reference: {printable(request.reference)}")
        if request.collapse:
            lines.append(f"  {request.collapse}{' The operator insisted.' * request.finished}")
        if request.copies:
            lines.append(f"  Copies of its images remained at {abridged(request.copies)}.")
        if request.changed:
            lines.append(f"  The data had changed since the training at {abridged(request.changed)}.")
    for more in summary.further:
        after = f", after the removal of {more.after}" if more.after else ""
        lines.append(f"Further training to round {more.to_round}{after}: {_state(more, summary.busy)}")
    lines += [] if summary.rows else absences(summary)
    if skipped := sum(site.skipped for site in summary.sites):
        lines.append(
            f"Unreadable images that were skipped: {skipped:,}. manifest.json or the site's log names them."
        )
    if summary.busy:
        lines.append("A job is working in this folder.")
    sites = plain_table("Site", "Train", "Validation", "Test", "")
    for site in summary.sites:
        counts = (f"{count:,}" for count in (site.train, site.validation, site.test))
        sites.add_row(Text(site.name), *counts, "removed" if site.removed else "")
    return Group(Text("\n".join(lines)), sites, *([closing_table(summary)] if summary.rows else []))


def as_text(summary: Summary) -> str:
    text = io.StringIO()
    Console(file=text, width=100).print(closing_table(summary))
    return f"{text.getvalue()}{locations(summary)}"


def plain_table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for header in others:
        table.add_column(Text(header), justify="right", overflow="fold")
    return table


def _number(value: float | None, signed: bool = False) -> str:
    return "-" if value is None else f"{value:{'+' if signed else ''}.1f}"


def _state(checkpoint: TrainingStatus, busy: bool) -> str:
    if checkpoint.finished:
        return "finished"
    where = f"after round {checkpoint.rounds_done} of {checkpoint.rounds}"
    return f"running, {where}" if busy else f"stopped {where}. To resume, repeat the command on this folder."
