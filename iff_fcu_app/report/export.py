"""Writes a comparison's table for the terminal, and as CSV, Markdown and LaTeX.

Names and settings come from users. Each format escapes them, so that they never act as markup or formulas.
"""

import csv
import io
import re
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from iff_fcu_app.core.errors import abridged, printable
from iff_fcu_app.core.score_names import SCORE_NAMES
from iff_fcu_app.core.store.audit_record import RULES
from iff_fcu_app.report.comparison import FIGURES, Comparison, MeanRow
from iff_fcu_app.report.terminal import plain_table

# Balanced accuracy is only in the CSV and JSON files, so that the table fits a page.
COLUMNS = {key: name.heading for key, name in SCORE_NAMES.items() if key != "balanced_accuracy"}
# A spreadsheet may take a cell that starts with one of these for a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", " ")
LATEX_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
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
class TextTable:
    """A comparison's table as formatted text, not yet escaped. Every format except CSV starts from it.

    Attributes:
        header: The columns' headings: the model, each varied setting, the figures, and the verdict.
        rows: The cells of each row.
        notes: The lines below the table, which are a legend and then the rows' own notes.
    """

    header: list[str]
    rows: list[list[str]]
    notes: list[str]

    @classmethod
    def of(cls, comparison: Comparison) -> "TextTable":
        """Return the table of `comparison`. It has a column for the marker only if one was measured."""
        varied = comparison.varied
        has_marker = any(row.marker is not None for row in comparison.rows)
        columns = [key for key in COLUMNS if key != "marker" or has_marker]
        header = [
            "Model",
            *(key.removeprefix("unlearn.") for key in varied),
            *(COLUMNS[key] for key in columns),
            "Verdict",
        ]
        rows = []
        notes = _legend(comparison, has_marker)
        for row in comparison.rows:
            settings = [_format_setting(row.varied.get(key, "")) for key in varied]
            figures = [_format_figure(row, key) for key in columns]
            rows.append([starred_name(row), *settings, *figures, _format_outcome(row)])
            if row.note:
                notes.append(f"{label(row)}: {row.note}")
        return cls(header, rows, [_on_one_line(note) for note in notes])


def label(row: MeanRow) -> str:
    """Return the model's name in `row` with its varied settings, as in "iff-fcu, unlearn.alpha = 0.5"."""
    settings = [f"{key} = {_format_setting(value)}" for key, value in row.varied.items()]
    return ", ".join([row.model, *settings])


def starred_name(row: MeanRow) -> str:
    """Return the name of the model in `row`. A star tells the reference from the method `retrain`."""
    return f"{row.model}*" if row.role == "reference" else row.model


def _on_one_line(text: str) -> str:
    """Return `text` with control characters escaped, and each run of whitespace as one space."""
    return " ".join(printable(text).split())


def _format_setting(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else _on_one_line(str(value))


def _format_figure(row: MeanRow, key: str) -> str:
    """Return the figure `key` of `row` with any spread. Bytes are given as megabytes, with no spread."""
    value = getattr(row, key)
    if value is None:
        return "-"
    if key == "bytes_sent":
        return f"{value / 1e6:.1f}"
    text = f"{value:+z.1f}" if key == "deviation" else f"{value:.1f}"  # "z" turns -0.0 into +0.0
    if key in row.spread:
        text += f" ±{row.spread[key]:.1f}"
    return text


def _format_outcome(row: MeanRow) -> str:
    """Return the last cell of `row`: its status unless that is `done`, and its verdicts."""
    words: list[str] = []
    if row.status != "done":
        words.append(row.status)
    for verdict, count in row.verdicts.items():
        words.append(f"{count} {verdict}" if row.runs > 1 else verdict)
    return ", ".join(words) or "-"


def _legend(comparison: Comparison, has_marker: bool) -> list[str]:
    """Return the lines that explain the table's columns and symbols."""
    seed_noun = "Seeds" if len(comparison.seeds) > 1 else "Seed"
    scope = (
        f"Leaving: {abridged(comparison.sites)}. {seed_noun}: {abridged(comparison.seeds)}. Scores are in %."
    )
    columns = (
        "Acc., macro-F1 and Error^t are on the test images, Error^r on the remaining sites' training images, "
        "and Error^f on the leaving site's. Dev. is Error^f minus the reference's."
    )
    if has_marker:
        columns += " Marker is how often the leaving site's marker fires."
    legend = [scope, columns]
    if any(row.role == "reference" for row in comparison.rows):
        noun = "retrains" if comparison.retrains > 1 else "retrain"
        legend.append(f"* The reference: {comparison.retrains} {noun} without the site, from other seeds.")
    if any(row.spread for row in comparison.rows):
        legend.append("± is the standard deviation over a row's runs.")
    if comparison.rules < RULES:
        legend.append(
            f"These verdicts are by version {comparison.rules} of the rules, which could say 'forgotten' "
            "while a trace remained."
        )
    return legend


def as_terminal(comparison: Comparison) -> str:
    """Return the table of `comparison` for a terminal, with its notes and the paths of its files.

    The table is as wide as it needs to be, since a folded number cannot be read.
    """
    contents = TextTable.of(comparison)
    table = plain_table(*contents.header)
    for *cells, outcome in contents.rows:
        # Each spread and each verdict goes on a line of its own, which keeps the columns narrow.
        stacked = [Text(cell.replace(" ±", "\n±")) for cell in cells]
        table.add_row(*stacked, Text(outcome.replace(", ", "\n")))
    text = io.StringIO()
    Console(file=text, width=1000).print(table)
    lines = [line.rstrip() for line in text.getvalue().splitlines()]
    paths = [f"Table: {file}" for file in comparison.files] + [f"Report: {comparison.report}"]
    return "\n".join([*lines, *contents.notes, "", *paths])


def as_csv(comparison: Comparison) -> str:
    """Return the rows of `comparison` as CSV, with every figure and its standard deviation."""
    varied = comparison.varied
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    spread_headings = [f"{name}_sd" for name in FIGURES]
    writer.writerow(
        ["model", "role", *varied, "status", "runs", "verdict", *FIGURES, *spread_headings, "note", "basis"]
    )
    for row in comparison.rows:
        settings = [row.varied.get(key) for key in varied]
        figures = [_round_for_csv(getattr(row, name)) for name in FIGURES]
        spreads = [_round_for_csv(row.spread.get(name)) for name in FIGURES]
        cells = [
            row.model,
            row.role,
            *settings,
            row.status,
            row.runs,
            row.verdict,
            *figures,
            *spreads,
            row.note,
            row.basis,
        ]
        writer.writerow([as_cell(cell) if isinstance(cell, str) else cell for cell in cells])
    return text.getvalue()


def _round_for_csv(number: float | None) -> float | None:
    if number is None:
        return None
    return round(number, 3) + 0  # adding 0 turns -0.0 into 0.0


def as_cell(text: str) -> str:
    """Return `text` for a CSV cell, with a leading apostrophe if a spreadsheet would run it as a formula."""
    is_signed_number = re.fullmatch(r"[+-][\d.]*", text)
    if text.startswith(FORMULA_STARTS) and not is_signed_number:
        return f"'{text}"
    return text


def as_markdown(comparison: Comparison) -> str:
    """Return the table of `comparison` in Markdown, with its notes as a list below."""
    table = TextTable.of(comparison)
    alignment = f"|---|{'--:|' * (len(table.header) - 2)}---|"  # right, except for the model and the verdict
    rows = [_markdown_row(cells) for cells in table.rows]
    notes = [f"- {_escape_markdown(note)}" for note in table.notes]
    return "\n".join([_markdown_row(table.header), alignment, *rows, "", *notes]) + "\n"


def _markdown_row(cells: list[str]) -> str:
    return f"| {' | '.join(map(_escape_markdown, cells))} |"


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)


def as_latex(comparison: Comparison) -> str:
    """Return the table of `comparison` as a LaTeX `tabular`, with its notes as comments above.

    A document can input the file as it is, and needs no package for it.
    """
    table = TextTable.of(comparison)
    alignment = f"l{'r' * (len(table.header) - 2)}l"
    lines = [
        *(f"% {note}" for note in table.notes),
        r"\begin{tabular}{" + alignment + "}",
        r"\hline",
        _latex_row(table.header),
        r"\hline",
        *map(_latex_row, table.rows),
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _latex_row(cells: list[str]) -> str:
    text = " & ".join(map(_escape_latex, cells))
    text = re.sub(r"Error\\textasciicircum\{\}(\w)", r"Error$^\1$", text)  # a real superscript
    text = re.sub(r"(?<= )-(?=\d)", "$-$", text)  # a real minus sign
    return text + r" \\"


def _escape_latex(text: str) -> str:
    return "".join(LATEX_ESCAPES.get(char, char) for char in text)
