"""A run's summary for the terminal."""

import io

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from iff_fcu_app.errors import abridged
from iff_fcu_app.report.summary import StageStatus, Summary

COLUMNS = {
    "accuracy": "Acc.",
    "macro_f1": "Macro\nF1",
    "balanced_accuracy": "Bal.\nacc.",
    "error_test": "Error^t",
    "error_retain": "Error^r",
    "error_forget": "Error^f",
    "deviation": "Dev.",
    "seconds": "Seconds",
}


def closing_table(summary: Summary) -> RenderableType:
    table = plain_table("Model", *COLUMNS.values())
    for row in summary.rows:
        cells = [_number(getattr(row, key), signed=key == "deviation") for key in COLUMNS]
        table.add_row(Text(row.model + ("*" if row.role == "reference" else "")), *cells)
    lines = ["In %, on the test images; Error^r on the retained training images."]
    if summary.forgotten:
        lines.append(f"Error^f is on {summary.forgotten}'s training images. Dev. is Error^f minus Retrain's.")
        retrains = next(request.retrains for request in summary.requests if request.site == summary.forgotten)
        if retrains:
            runs = "one run" if retrains == 1 else f"the mean of {retrains} runs"
            lines.append(f"* The reference: {runs} without {summary.forgotten}, from another seed.")
        lines.append("These scores do not show that a site is forgotten.")
    return Group(table, Text("\n".join(lines), style="dim"))


def status_page(summary: Summary) -> RenderableType:
    imported = summary.training.finished and not summary.training.rounds
    lines = [f"Training: {'done elsewhere' if imported else _state(summary.training, summary.busy)}"]
    for request in summary.requests:
        received = f"{request.received:%Y-%m-%d %H:%M} UTC"
        lines.append(
            f"Removal of {request.site} by {request.method}, {received}: {_state(request, summary.busy)}"
        )
        if request.copies:
            holders = abridged([f"{count:,} at {site}" for site, count in request.copies.items()])
            lines.append(f"  Copies of its images remained at other sites: {holders}.")
        if request.changed:
            lines.append(f"  The data had changed since the training at {abridged(request.changed)}.")
    if skipped := sum(site.skipped for site in summary.sites):
        lines.append(f"Unreadable images that were skipped: {skipped:,}. manifest.json names them.")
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
    return f"{text.getvalue()}Run folder: {summary.run}"


def plain_table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for header in others:
        table.add_column(Text(header), justify="right", overflow="fold")
    return table


def _number(value: float | None, signed: bool) -> str:
    return "-" if value is None else f"{value:{'+' if signed else ''}.1f}"


def _state(stage: StageStatus, busy: bool) -> str:
    if stage.finished:
        return "finished"
    where = f"after round {stage.rounds_done} of {stage.rounds}"
    return f"running, {where}" if busy else f"stopped {where}. To resume, repeat the command on this folder."
