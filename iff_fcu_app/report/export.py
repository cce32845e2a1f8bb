"""A comparison's table for the terminal, and as CSV, Markdown and LaTeX. Users' text stays text in each."""

import csv
import io
import re
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from iff_fcu_app.core.errors import abridged, printable
from iff_fcu_app.core.score_names import SCORE_NAMES
from iff_fcu_app.report.comparison import FIGURES, Comparison, MeanRow
from iff_fcu_app.report.terminal import plain_table

# Balanced accuracy is in the CSV alone, so that the table fits a page.
COLUMNS = {key: name.heading for key, name in SCORE_NAMES.items() if key != "balanced_accuracy"}
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", " ")
LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after \\, it would start an argument
    "*": "{*}",
    "±": r"$\pm$",
}


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    rows: list[list[str]]
    notes: list[str]

    @classmethod
    def of(cls, comparison: Comparison) -> "Sheet":
        rows, varied = comparison.rows, comparison.varied
        columns = [key for key in COLUMNS if key != "marker" or any(row.marker is not None for row in rows)]
        header = [
            "Model",
            *(key.removeprefix("unlearn.") for key in varied),
            *map(COLUMNS.__getitem__, columns),
        ]
        cells = [
            [
                row.model + "*" * (row.role == "reference"),
                *(_plain(row.varied.get(key, "")) for key in varied),
                *(_figure(row, key) for key in columns),
                _outcome(row),
            ]
            for row in rows
        ]
        notes = [
            *_legend(comparison, "marker" in columns),
            *(f"{label(row)}: {row.note}" for row in rows if row.note),
        ]
        return cls([*header, "Verdict"], cells, [" ".join(printable(note).split()) for note in notes])


def label(row: MeanRow) -> str:
    return row.model + "".join(f", {key} = {_plain(value)}" for key, value in row.varied.items())


def _plain(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else " ".join(printable(str(value)).split())


def _figure(row: MeanRow, key: str) -> str:
    if (value := getattr(row, key)) is None:
        return "-"
    unit = 1e6 if key == "bytes_sent" else 1
    text = f"{value / unit:{'+z' if key == 'deviation' else ''}.1f}"
    return f"{text} ±{row.spread[key] / unit:.1f}" if key in row.spread and key != "bytes_sent" else text


def _outcome(row: MeanRow) -> str:
    words = [f"{count} {verdict}" if row.runs > 1 else verdict for verdict, count in row.verdicts.items()]
    return ", ".join([row.status] * (row.status != "done") + words) or "-"


def _legend(comparison: Comparison, marker: bool) -> list[str]:
    sites, seeds, count = abridged(comparison.sites), comparison.seeds, comparison.retrains
    legend = [
        f"Leaving: {sites}. Seed{'s' * (len(seeds) > 1)}: {abridged(seeds)}. Scores are in %.",
        "Acc., macro-F1 and Error^t are on the test images, Error^r on the remaining sites' training images, "
        "and Error^f on the leaving site's. Dev. is Error^f minus the reference's."
        + " Marker is how often the leaving site's marker fires."
        * marker,
    ]
    if any(row.role == "reference" for row in comparison.rows):
        legend.append(
            f"* The reference: {count} retrain{'s' * (count > 1)} without the site, from other seeds."
        )
    if any(row.spread for row in comparison.rows):
        legend.append("± is the standard deviation over a row's runs.")
    return legend


def as_terminal(comparison: Comparison) -> str:
    """As wide as it needs to be, since a folded number cannot be read."""
    sheet, text = Sheet.of(comparison), io.StringIO()
    table = plain_table(*sheet.header)
    for *figures, outcome in sheet.rows:
        table.add_row(
            *(Text(cell.replace(" ±", "\n±")) for cell in figures), Text(outcome.replace(", ", "\n"))
        )
    Console(file=text, width=1000).print(table)
    places = [f"Table: {file}" for file in comparison.files] + [f"Report: {comparison.report}"]
    return "\n".join([*map(str.rstrip, text.getvalue().splitlines()), *sheet.notes, "", *places])


def as_csv(comparison: Comparison) -> str:
    text, varied = io.StringIO(), comparison.varied
    writer = csv.writer(text, lineterminator="\n")
    spreads = [f"{name}_sd" for name in FIGURES]
    writer.writerow(["model", "role", *varied, "status", "runs", "verdict", *FIGURES, *spreads, "note"])
    for row in comparison.rows:
        numbers = [*(getattr(row, name) for name in FIGURES), *map(row.spread.get, FIGURES)]
        cells = [row.model, row.role, *map(row.varied.get, varied), row.status, row.runs, row.verdict]
        cells += [*(None if number is None else round(number, 3) + 0 for number in numbers), row.note]
        writer.writerow([as_cell(cell) if isinstance(cell, str) else cell for cell in cells])
    return text.getvalue()


def as_cell(text: str) -> str:
    """So that a spreadsheet does not run it as a formula."""
    return f"'{text}" if text.startswith(FORMULA_STARTS) and not re.fullmatch(r"[+-][\d.]*", text) else text


def as_markdown(comparison: Comparison) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)

    sheet = Sheet.of(comparison)
    lines = [f"| {' | '.join(map(escaped, cells))} |" for cells in (sheet.header, *sheet.rows)]
    lines.insert(1, f"|---|{'--:|' * (len(sheet.header) - 2)}---|")
    return "\n".join([*lines, "", *(f"- {escaped(note)}" for note in sheet.notes)]) + "\n"


def as_latex(comparison: Comparison) -> str:
    """A tabular, to \\input. It needs no package."""

    def line(cells: list[str]) -> str:
        text = " & ".join("".join(LATEX.get(char, char) for char in cell) for cell in cells)
        text = re.sub(r"Error\\textasciicircum\{\}(\w)", r"Error$^\1$", text)
        return re.sub(r"(?<= )-(?=\d)", "$-$", text) + r" \\"

    sheet = Sheet.of(comparison)
    begin = f"\\begin{{tabular}}{{l{'r' * (len(sheet.header) - 2)}l}}"
    body = [
        begin,
        r"\hline",
        line(sheet.header),
        r"\hline",
        *map(line, sheet.rows),
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join([*(f"% {note}" for note in sheet.notes), *body]) + "\n"
