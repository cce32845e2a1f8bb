"""Writes a comparison's table for the terminal, and as CSV, Markdown and LaTeX.

Names and settings come from users. Each format escapes them, so that they never act as markup or formulas.
"""

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich.console import Console
from rich.text import Text

from iff_fcu_app.core.errors import abridged, printable
from iff_fcu_app.core.score_names import score_names
from iff_fcu_app.core.store.audit_record import RULES
from iff_fcu_app.report.comparison import FIGURES, Comparison, MeanRow
from iff_fcu_app.report.terminal import plain_table

# These are only in the CSV and JSON files, so that the table fits a page.
LEFT_OUT = ("balanced_accuracy", "validation_accuracy")
MOST_COLUMNS = 9  # in the terminal and the report, beside those that name the model
# A table has these columns only if some row has a value, and then explains them.
LEGENDS = {
    "accuracy_forgotten": "{} is on the test images of the removed classes.",
    "accuracy_retained": "{} is on those of the other classes.",
    "validation_score": "{} is on the remaining sites' validation images, and is for tuning.",
    "validation_macro_f1": "{} is on the remaining sites' validation images, and is for tuning.",
    "membership": "Member. AUC is near the reference's if the removed images look like unseen ones.",
    "noise": "Noise z is around 0 if their noise canaries are unknown to the model.",
    "twins": "Twins z is the same for their twin canaries.",
    "marker": "Marker is how often the leaving site's marker fires.",
    "compute": "Compute is in thousands of images trained on, and a forward pass counts a third.",
}
# The CSV file begins with these figures, so that every released column keeps its place.
FIRST_FIGURES = (
    *("accuracy", "macro_f1", "balanced_accuracy", "error_test", "error_retain", "error_forget"),
    *("deviation", "marker", "seconds", "bytes_sent"),
)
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
        names: The number of columns, from the first, that tell the rows apart.
    """

    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    names: int

    @classmethod
    def of(cls, comparison: Comparison) -> "TextTable":
        """Return the table of `comparison`, with the user's own metrics as its last figures."""
        varied = comparison.varied
        headings = {
            key: name.heading
            for key, name in score_names(comparison.score_name).items()
            if key not in LEFT_OUT
        }
        measured = [
            key
            for key in LEGENDS
            if key in headings and any(row.figure(key) is not None for row in comparison.rows)
        ]
        columns = [key for key in headings if key not in LEGENDS or key in measured] + comparison.metrics
        header = [
            "Model",
            *(key.removeprefix("unlearn.") for key in varied),
            *(headings.get(key, key) for key in columns),
            "Verdict",
        ]
        rows = []
        notes = _legend(comparison, [LEGENDS[key].format(headings[key]) for key in measured])
        for row in comparison.rows:
            settings = [_format_setting(row.varied.get(key, "")) for key in varied]
            figures = [_format_figure(row, key) for key in columns]
            rows.append([starred_name(row), *settings, *figures, _format_outcome(row)])
            if row.note:
                notes.append(f"{label(row)}: {row.note}")
        return cls(header, rows, [_on_one_line(note) for note in notes], names=1 + len(varied))

    def pieces(self, width: int) -> list["TextTable"]:
        """Cut the table into as few as have at most `width` other columns each, beside those of the names."""
        columns = list(range(self.names, len(self.header)))
        size = math.ceil(len(columns) / math.ceil(len(columns) / width))
        pieces = []
        for start in range(0, len(columns), size):
            shown = [*range(self.names), *columns[start : start + size]]
            header, *rows = ([cells[column] for column in shown] for cells in (self.header, *self.rows))
            pieces.append(replace(self, header=header, rows=rows))
        return pieces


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
    value = row.figure(key)
    if value is None:
        return "-"
    if key == "bytes_sent":
        return f"{value / 1e6:.1f}"
    unit = 1000 if key == "compute" else 1
    form = "z.1f" if key in FIGURES else ".3g"  # "z" turns -0.0 into 0.0
    text = f"{value / unit:{'+' if key == 'deviation' else ''}{form}}"
    if key in row.spread:
        text += f" ±{row.spread[key] / unit:{form}}"
    return text


def _format_outcome(row: MeanRow) -> str:
    """Return the last cell of `row`: its status unless that is `done`, and its verdicts."""
    words: list[str] = []
    if row.status != "done":
        words.append(row.status)
    for verdict, count in row.verdicts.items():
        words.append(f"{count} {verdict}" if row.runs > 1 else verdict)
    return ", ".join(words) or "-"


def _legend(comparison: Comparison, measured: list[str]) -> list[str]:
    """Return the lines that explain the table's symbols and columns. `measured` has the optional ones."""
    seed_noun = "Seeds" if len(comparison.seeds) > 1 else "Seed"
    seeds = abridged(comparison.seeds) + (
        ", each with its own partition" if comparison.vary_partition else ""
    )
    test_images = "the central test set" if comparison.central_test else "the test images"
    legend = [
        f"Leaving: {abridged(comparison.sites)}. {seed_noun}: {seeds}. Scores are in %.",
        f"{comparison.score_name or 'Acc., macro-F1'} and Error^t are on {test_images}, Error^r on the "
        "retained training images, and Error^f on the removed ones. Dev. is Error^f minus the reference's.",
    ]
    if comparison.score_name:
        legend.append(f"Each error is 100 minus the {comparison.score_name}.")
    if measured:
        legend.append(" ".join(measured))
    if comparison.metrics:
        legend.append(
            "Your metrics are on the remaining sites' test images or, with _forget, on the removed images."
        )
    if any(row.role == "reference" for row in comparison.rows):
        noun = "retrains" if comparison.retrains > 1 else "retrain"
        each = " for each partition" if comparison.vary_partition else ""
        legend.append(
            f"* The reference: {comparison.retrains} {noun}{each} without what leaves, from other seeds."
        )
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

    A wide table is cut into several, since a folded number cannot be read.
    """
    contents = TextTable.of(comparison)
    text = io.StringIO()
    for piece in contents.pieces(MOST_COLUMNS):
        table = plain_table(*(heading.replace(" ", "\n") for heading in piece.header))
        for cells in piece.rows:
            # Each spread and each verdict goes on a line of its own, which keeps the columns narrow.
            table.add_row(*(Text(cell.replace(" ±", "\n±").replace(", ", "\n")) for cell in cells))
        Console(file=text, width=1000).print(table)
    lines = [line.rstrip() for line in text.getvalue().splitlines()]
    paths = [f"Table: {file}" for file in comparison.files] + [f"Report: {comparison.report}"]
    return "\n".join([*lines, *contents.notes, "", *paths])


def as_csv(comparison: Comparison) -> str:
    """Return the rows of `comparison` as CSV, with every figure and its standard deviation."""
    varied = comparison.varied
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    further = [name for name in FIGURES if name not in FIRST_FIGURES] + comparison.metrics
    header = ["model", "role", *varied, "status", "runs", "verdict"]
    writer.writerow([*header, *_with_spreads(FIRST_FIGURES), "note", "basis", *_with_spreads(further)])
    for row in comparison.rows:
        settings = [row.varied.get(key) for key in varied]
        cells = [row.model, row.role, *settings, row.status, row.runs, row.verdict]
        cells += [*_csv_figures(row, FIRST_FIGURES), row.note, row.basis, *_csv_figures(row, further)]
        writer.writerow([as_cell(cell) if isinstance(cell, str) else cell for cell in cells])
    return text.getvalue()


def _with_spreads(names: Sequence[str]) -> list[str]:
    return [*names, *(f"{name}_sd" for name in names)]


def _csv_figures(row: MeanRow, names: Sequence[str]) -> list[float | None]:
    """Return the figures of `row` with these `names`, and then their spreads. A metric keeps its digits."""
    cells = []
    for value_of in (row.figure, row.spread.get):
        for name in names:
            value = value_of(name)
            # Adding 0 turns -0.0 into 0.0.
            cells.append(round(value, 3) + 0 if value is not None and name in FIGURES else value)
    return cells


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
    rows = [markdown_row(cells) for cells in table.rows]
    notes = [f"- {escape_markdown(note)}" for note in table.notes]
    return "\n".join([markdown_row(table.header), alignment, *rows, "", *notes]) + "\n"


def markdown_row(cells: list[str]) -> str:
    """Return `cells` as a row of a Markdown table, in which each stays text."""
    return f"| {' | '.join(map(escape_markdown, cells))} |"


def escape_markdown(text: str) -> str:
    """Return `text` in a form in which Markdown shows it as it is."""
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
