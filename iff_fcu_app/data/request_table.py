"""Reads a table of requests, which has one row for each patient who is to be erased."""

from pathlib import Path

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.readers.label_tables import read_table, refuse_rows
from iff_fcu_app.data.readers.names import site_column
from iff_fcu_app.data.readers.value_maps import WHOLE_NUMBER

COLUMNS = ("site", "patient", "reference", "received")
MAX_ROWS = 10_000


def read_requests(file: Path) -> list[list[str]]:
    """Return the rows of the CSV, TSV or xlsx `file`, as the setting `unlearn.requests` has them.

    Raises:
        InputError: The file cannot be read, or a row lacks its site or its patient.
    """
    remedy = "It needs the columns site and patient, and may have reference and received."
    table = read_table(file, {name: name for name in COLUMNS}, COLUMNS[2:], remedy)
    if len(table) > MAX_ROWS:
        raise InputError(f"{file} has {len(table):,} rows, over the limit of {MAX_ROWS:,}. Divide it.")
    table = table.reindex(columns=COLUMNS, fill_value="")
    for name in COLUMNS[:2]:
        table[name] = table[name].str.replace(WHOLE_NUMBER, r"\1", regex=True)
        refuse_rows(table[table[name] == ""], file, f"have no {name}")
    table["received"] = table["received"].str.removesuffix(" 00:00:00")
    is_day = table["received"].str.fullmatch(r"(\d{4}-\d\d-\d\d)?")
    refuse_rows(table[~is_day], file, "have a day of receipt that is not written as YYYY-MM-DD")
    sites = site_column(table["site"].tolist(), lambda row: f"line {table.index[row]} of {file}")
    table["site"] = [sites.names[code] for code in sites.codes]
    rows: list[list[str]] = table.drop_duplicates().to_numpy().tolist()
    return rows
