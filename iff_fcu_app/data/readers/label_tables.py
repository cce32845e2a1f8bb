"""Reads a label table as text, however a spreadsheet saved it."""

import csv
import gzip
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from iff_fcu_app.core.config import MAX_IMAGES
from iff_fcu_app.core.errors import InputError, abridged

MAX_TABLE_BYTES = 2**30
MAX_ROWS = MAX_IMAGES
HEADER_LINES = 20


def read_table(
    path: Path, headers: Mapping[str, str], optional: Collection[str] = (), remedy: str = ""
) -> pd.DataFrame:
    """Return some columns of a CSV, TSV or xlsx file, as stripped text and without empty rows.

    A text file may be gzipped.

    Args:
        path: The file.
        headers: For each column to return, its name in the result and its header in the file.
        optional: The names of the columns that the file may lack.
        remedy: The sentence that ends the message if a needed column is missing.

    Returns:
        The table, whose index holds each row's line number in the file.
    """
    header = _Header(path, headers, optional, remedy)
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers", ".parquet"):
        raise InputError(f"{path} is in a format that cannot be read. Save it as xlsx or as 'CSV UTF-8'.")
    if path.suffix.lower() in (".zip", ".7z", ".bz2", ".xz", ".zst", ".tar", ".tgz"):
        raise InputError(f"{path} is an archive. Unpack it, and name the table in it.")
    try:
        _check_size(path, path.stat().st_size)
        table = _read_workbook(header) if path.suffix.lower() in (".xlsx", ".xlsm") else _read_text(header)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is damaged, or is not gzipped. Download it again, or rename it.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    table = table.apply(lambda column: column.str.strip())
    table = table[(table != "").any(axis=1)]
    table = _without_repeated_headers(table, headers)
    if table.empty:
        raise InputError(f"{path} has no rows below its header. Add a row for each image.")
    return table


def one_row_each(table: pd.DataFrame, key: str | list[str], path: Path) -> pd.DataFrame:
    """Return a table in which equal rows are merged. Raise an InputError if rows disagree about one image.

    Args:
        table: The rows, as `read_table` returns them.
        key: The column or columns that identify an image.
        path: The table's file, for the message.
    """
    repeated = table[table.duplicated(key, keep=False)]
    distinct = repeated.drop_duplicates()
    refuse_rows(distinct[distinct.duplicated(key, keep=False)], path, "disagree about one image")
    return table.drop(repeated.index.difference(distinct.index))


def zero_or_one(column: pd.Series) -> pd.Series:
    """Return the texts in `column` as the numbers 0 and 1, with NaN for any other value."""
    codes, texts = pd.factorize(column)
    # Only 0 and 1 are valid, so a comma can be nothing but a decimal one.
    digits = pd.Series(texts).str.replace(",", ".").str.lower().replace({"true": "1", "false": "0"})
    numbers = pd.to_numeric(digits, errors="coerce")
    return pd.Series(numbers.where(numbers.isin([0, 1])).to_numpy(float)[codes], column.index)


def marked_class(table: pd.DataFrame, columns: Sequence[str], path: Path) -> pd.Series:
    """Return the position among `columns` of the one that each row marks with 1, or -1 if it marks none.

    Raises:
        InputError: A row of the table at `path` has another value than 0 or 1, or marks several classes.
    """
    marks = pd.DataFrame({name: zero_or_one(table[name]) for name in columns})
    refuse_rows(table[marks.isna().any(axis=1)], path, "mark a class with another value than 0 or 1")
    remedy = "Correct or remove them, or set data.task=multilabel."
    refuse_rows(
        table[marks.sum(axis=1) > 1], path, "mark several classes with 1, and an image can have one", remedy
    )
    return pd.Series(marks.to_numpy().argmax(axis=1), table.index).where(marks.any(axis=1), -1)


def refuse_rows(rows: pd.DataFrame, path: Path, fault: str, remedy: str = "Correct or remove them.") -> None:
    """Raise an InputError that lists the lines of some faulty rows, if there are any.

    Args:
        rows: The faulty rows of a table from `read_table`. Their first column names them in the message.
        path: The table's file.
        fault: What is wrong, in words that follow "these lines".
        remedy: The sentence that ends the message.
    """
    if len(rows):
        lines = [f"{line} ({name})" if name else line for line, name in rows.iloc[:20, 0].items()]
        more = f", and {len(rows) - len(lines):,} more" if len(rows) > len(lines) else ""
        raise InputError(f"{path}: these lines {fault}: {abridged(lines, 20)}{more}. {remedy}")


def _without_repeated_headers(table: pd.DataFrame, headers: Mapping[str, str]) -> pd.DataFrame:
    """Return `table` without the rows that repeat its header, as happens where files were joined."""
    repeats = table
    for name in reversed(table.columns):
        repeats = repeats[repeats[name].str.lstrip("\ufeff").str.lower() == headers[name].strip().lower()]
    return table.drop(repeats.index)


class _Header:
    """Recognises the header among a table's first lines. The arguments are those of `read_table`."""

    def __init__(
        self, path: Path, headers: Mapping[str, str], optional: Collection[str], remedy: str
    ) -> None:
        self.path = path
        self._remedy = remedy
        self._wanted = {name: header.strip().lower() for name, header in headers.items()}
        self._needed = list(dict.fromkeys(header for name, header in headers.items() if name not in optional))
        self._fullest_line: list[str] = []  # the likeliest header so far, to quote if none is found

    def positions(self, cells: Iterable[str]) -> dict[str, int] | None:
        """Return the position of each wanted column if `cells` are the header, or else None."""
        cells = [cell.strip() for cell in cells]
        names = [cell.lower() for cell in cells]
        filled = [cell for cell in cells if cell]
        if len(filled) > len(self._fullest_line):
            self._fullest_line = filled
        if not all(header.strip().lower() in names for header in self._needed):
            return None
        if twice := [header for header in self._wanted.values() if names.count(header) > 1]:
            raise InputError(f"{self.path} has the column '{twice[0]}' twice. Rename or remove one.")
        return {name: names.index(header) for name, header in self._wanted.items() if header in names}

    def nearly(self, cells: Iterable[str]) -> bool:
        """Return whether `cells` have at least two of the wanted headers, and so were meant as the header."""
        names = {cell.strip().lower() for cell in cells}
        return len(names.intersection(self._wanted.values())) > 1

    def missing(self) -> InputError:
        """Return the error for a table in which no header was found."""
        quoted = [f"{cell!r:.40}" for cell in self._fullest_line]
        found = f" It has: {abridged(quoted)}." if quoted else ""
        return InputError(
            f"{self.path} needs a header with the columns {', '.join(self._needed)} "
            f"in its first {HEADER_LINES} lines.{found} {self._remedy}".strip()
        )


def _check_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise InputError(f"{path} holds over 1 GiB, the limit for a table. Remove unused columns.")


def _open_text(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def _read_text(header: _Header) -> pd.DataFrame:
    """Return the wanted columns of a CSV or TSV file."""
    path = header.path
    try:
        _check_lines(path)
        above, separator, positions = _find_header(header)
        lines = []
        columns: dict[int, list[str]] = {position: [] for position in positions.values()}
        with _open_text(path) as file:
            for line, cells in _regular_rows(islice(file, above, None), above + 1, separator, path):
                lines.append(line)
                for position, column in columns.items():
                    column.append(cells[position])
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise InputError(f"{path} is not a regular table: {error}. Look for a lone quotation mark.") from None
    return pd.DataFrame({name: columns[position] for name, position in positions.items()}, lines, dtype=str)


def _regular_rows(
    text: Iterable[str], header_line: int, separator: str, path: Path
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row in `text`, which begins with the header.

    A row with fewer cells than the header is filled up with empty ones.
    """
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True)
    width = len(next(reader))
    line = header_line + reader.line_num
    for cells in reader:
        next_line = header_line + reader.line_num
        if next_line > line + 1 and _swallows_rows(cells, separator, width):
            raise InputError(
                f"{path}: a quotation mark in line {line} runs on into later rows. Close or remove it."
            )
        if len(cells) < width:
            cells += [""] * (width - len(cells))
        elif len(cells) > width and any(map(str.strip, cells[width:])):
            raise InputError(
                f"{path} is not a regular table: line {line} has more cells than the header. "
                "A cell that holds the separator needs quotation marks."
            )
        yield line, cells
        line = next_line


def _swallows_rows(cells: list[str], separator: str, width: int) -> bool:
    """Return whether a cell has a further line that looks like a row. Other further lines are allowed."""
    for cell in cells:
        for further_line in cell.split("\n")[1:]:
            if further_line.count(separator) >= max(1, width - 2):
                return True
    return False


def _check_lines(path: Path) -> None:
    """Raise an InputError if the file is not text, or has too many lines, before any of it is parsed."""
    lines = size = 0
    with _open_text(path) as file:
        while block := file.read(2**24):
            if "\0" in block:
                raise InputError(f"{path} is not UTF-8 text, or is damaged. Save it as 'CSV UTF-8'.")
            lines, size = lines + block.count("\n"), size + len(block)
            _check_size(path, size)
            if lines > MAX_ROWS + 1:
                raise InputError(f"{path} has over {MAX_ROWS:,} rows, the limit. Remove some.")


def _find_header(header: _Header) -> tuple[int, str, dict[str, int]]:
    """Return the number of lines above a text file's header, its separator, and the columns' positions."""
    with _open_text(header.path) as file:
        for above, line in enumerate(islice(file, HEADER_LINES)):
            for separator in ",;\t":
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                if positions := header.positions(cells):
                    return above, separator, positions
    raise header.missing()


def _read_workbook(header: _Header) -> pd.DataFrame:
    """Return the wanted columns of the one sheet in an xlsx workbook that has the header."""
    import openpyxl

    path = header.path
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and extensions
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook,
        ):
            sheets = {sheet.title: _read_sheet(sheet, header) for sheet in workbook.worksheets}
    except (InputError, PermissionError):
        raise
    except Exception:  # openpyxl passes on whatever its parsers raise
        raise InputError(
            f"{path} is not an xlsx workbook, is damaged, or has a password. Save it again, without one."
        ) from None
    tables = {title: table for title, table in sheets.items() if table is not None}
    if len(tables) > 1:
        raise InputError(f"{path} has several sheets of images: {abridged(list(tables))}. Join them in one.")
    if not tables:
        raise header.missing()
    return tables.popitem()[1]


def _read_sheet(sheet: Any, header: _Header) -> pd.DataFrame | None:
    """Return the wanted columns of `sheet`, or None if it has no such header."""
    sheet.reset_dimensions()  # some writers state them wrongly
    rows = sheet.iter_rows(values_only=True)
    for above, row in enumerate(islice(rows, HEADER_LINES)):
        if positions := header.positions(map(_text, row)):
            cells = [_cells(row, positions.values()) for row in islice(rows, MAX_ROWS)]
            table = pd.DataFrame(cells, columns=list(positions), dtype=str)
            table.index += above + 2
            return table
        if header.nearly(map(_text, row)):  # the sheet's images must not vanish unnoticed
            raise InputError(f"In the sheet '{sheet.title}': {header.missing()}")
    return None


def _cells(row: Sequence[object], positions: Iterable[int]) -> list[str]:
    """Return the cells of `row` at `positions`, as text. A row may end before its last columns."""
    return [_text(row[position]) if position < len(row) else "" for position in positions]


def _text(cell: object) -> str:
    """Return `cell` as a spreadsheet would write it to a CSV file."""
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return str(cell).upper()
    return str(cell)
