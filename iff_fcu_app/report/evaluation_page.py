"""Lays out an `Evaluation`, as tables for the terminal and as one HTML page with its plots."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from iff_fcu_app import __version__
from iff_fcu_app.core.errors import printable
from iff_fcu_app.core.store.files import now, write_bytes
from iff_fcu_app.report.evaluation import Evaluation, Figures, GroupFigures
from iff_fcu_app.report.evaluation_template import TEMPLATE
from iff_fcu_app.report.terminal import plain_table

MOST_ROWS = 100  # of a table of each site's classes


@dataclass(frozen=True)
class Section:
    """One table of figures.

    Attributes:
        kind: What its rows are, such as "Site".
        rows: The figures of each row, by its name.
        before: The same for the model before the request, or nothing.
        columns: By its heading, each column's score, and the class that it is of if that is not the row's
            own.
    """

    kind: str
    rows: Mapping[str, Figures]
    before: Mapping[str, Figures]
    columns: Mapping[str, tuple[str, str | None]]

    def cells(self, name: str) -> Iterator[tuple[str, Figures, Figures | None]]:
        """Yield each column's score for the row `name`, with the figures that hold it now and before."""
        for score, label in self.columns.values():
            now, before = self.rows[name], self.before.get(name)
            if label and isinstance(now, GroupFigures):
                now, before = (
                    now.classes[label],
                    before.classes[label] if isinstance(before, GroupFigures) else None,
                )
            yield score, now, before


def sections(result: Evaluation) -> Iterator[Section]:
    """Yield the tables of `result` by class, by site and by each column of subgroups."""
    before = result.before
    yield Section("Class", result.classes, before.classes if before else {}, _columns(result.of_a_class))
    columns = _columns(result.titles or result.of_a_class)
    # The mean sensitivity of two classes is their mean specificity too, and hides both.
    if len(result.classes) == 2 and not result.titles:
        columns = {"AUROC": ("auroc", None)} | {
            f"Sensitivity for {each}": ("sensitivity", each) for each in result.classes
        }
    if result.sites:
        yield Section("Site", result.sites, before.sites if before else {}, columns)
    for column, subgroups in result.subgroups.items():
        yield Section(column, subgroups, before.subgroups[column] if before else {}, columns)


def _columns(titles: Mapping[str, str]) -> dict[str, tuple[str, str | None]]:
    return {title: (key, None) for key, title in titles.items()}


def cell(figures: Figures, name: str) -> str:
    """Return the score `name` in `figures` with its interval."""
    if (value := getattr(figures, name)) is None:
        return "-"
    low, high = figures.intervals[name]
    return f"{value:.1f} ({low:.1f}\N{EN DASH}{high:.1f})"


def change(figures: Figures, before: Figures, name: str) -> str:
    """Return how far the score `name` in `figures` is from that `before`, with the interval of that."""
    if name not in figures.changes:
        return "-"
    low, high = figures.changes[name]
    return f"{getattr(figures, name) - getattr(before, name):+z.1f} ({low:+z.1f} to {high:+z.1f})"


def evaluation_tables(result: Evaluation) -> RenderableType:
    """Return what `evaluate` prints."""
    where = result.table or "the sites' test images"
    heading = Text(printable(f"{result.images:,} images of {result.patients:,} patients, from {where}."))
    before = result.before
    overall = plain_table("Score", "Now", *([f"Before request {result.request}", "Change"] if before else []))
    for name, label in result.of_all.items():
        earlier = [cell(before, name), change(result, before, name)] if before else []
        overall.add_row(Text(label), cell(result, name), *earlier)
    tables = [overall]
    for section in sections(result):
        headings = (printable(title).replace(" for ", " for\n", 1) for title in section.columns)
        tables.append(plain_table(printable(section.kind), "Images", *headings))
        for title, row in section.rows.items():
            cells = (cell(figures, score) for score, figures, _ in section.cells(title))
            tables[-1].add_row(Text(printable(title)), f"{row.images:,}", *cells)
    footnote = "In %, with 95% intervals that resample patients. Scores of several classes are their means."
    return Group(
        heading, *tables, Text(footnote, style="dim"), *(Text(f"Warning: {each}") for each in result.warnings)
    )


def write_evaluation(result: Evaluation, path: Path, name: str, min_count: int) -> None:
    """Write the page of `result` for the run `name` to `path`. Each figure has `min_count` images."""
    import jinja2

    from iff_fcu_app.report import evaluation_plots, plots  # matplotlib is slow to import

    def by_class(groups: Mapping[str, GroupFigures]) -> dict[str, Figures]:
        return {f"{site}: {label}": row for site, own in groups.items() for label, row in own.classes.items()}

    shown = list(sections(result))
    cells = {title: row for title, row in by_class(result.sites).items() if row.images >= min_count}
    if 0 < len(cells) <= MOST_ROWS and len(result.classes) > (1 if result.titles else 2):
        before = by_class(result.before.sites) if result.before else {}
        shown.append(Section("Site and class", cells, before, _columns(result.of_a_class)))
    with plots.style():
        roc = evaluation_plots.roc(result, min_count)
        reliability = evaluation_plots.reliability(result, min_count)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.from_string(TEMPLATE).render(
        it=result,
        name=printable(name),
        table=printable(result.table.name) if result.table else "",
        time=now(),
        version=__version__,
        min_count=min_count,
        sections=shown,
        roc=roc,
        reliability=reliability,
        cell=cell,
        change=change,
    )
    write_bytes(path, page.encode())
