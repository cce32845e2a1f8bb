"""Reads a label table as text, however a spreadsheet saved it."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from iff_fcu_app.errors import InputError, abridged

MAX_TABLE_BYTES = 2**30
HEADER_LINES = 20


def read_table(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    """Return `columns`, stripped, without empty rows. The index holds each row's line number."""
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is over 1 GiB, the limit for a table. Remove unused columns.")
        text = path.read_text(encoding="utf-8-sig")
        above, separator, positions = _find_header(path, text, columns)
        table = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            header=None,
            skiprows=above,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (pd.errors.ParserError, csv.Error) as error:
        raise InputError(f"{path} is not a regular table: {str(error).strip()}. Mend that line.") from None
    table = table.iloc[1:, positions].set_axis(columns, axis=1).apply(lambda column: column.str.strip())
    table.index += above + 1
    return table[(table != "").any(axis=1)]


def one_row_each(table: pd.DataFrame, key: str, path: Path) -> pd.DataFrame:
    """Merge equal rows, and refuse rows that disagree about one `key`."""
    table = table.drop_duplicates()
    refuse_rows(table[table.duplicated(key, keep=False)], path, f"give one {key} different values")
    return table


def refuse_rows(rows: pd.DataFrame, path: Path, fault: str) -> None:
    if len(rows):
        lines = [f"{line} ({name})" for line, name in rows.iloc[:, 0].items()]
        raise InputError(f"{path}: these lines {fault}: {abridged(lines)}. Correct or remove them.")


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[int, str, list[int]]:
    wanted = [column.lower() for column in columns]
    for above, line in enumerate(text.split("\n", HEADER_LINES)[:HEADER_LINES]):
        for separator in ",;\t":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells]
            if all(names.count(name) == 1 for name in wanted):
                return above, separator, [names.index(name) for name in wanted]
    raise InputError(
        f"{path} needs a header with each of the columns {', '.join(columns)} once, "
        f"separated by commas, semicolons or tabs, in its first {HEADER_LINES} lines."
    )
