"""A CSV, TSV or xlsx table with a row per image."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.core.config_io import typed_path
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.dataset import Dataset, Integers, Progress
from iff_fcu_app.data.files import CLUTTER, data_path, is_image_file, left_out, visible
from iff_fcu_app.data.readers.label_tables import one_row_each, read_table, refuse_rows
from iff_fcu_app.data.readers.names import SPLIT_WORDS, class_column, site_column

OPTIONAL = ("site", "group", "split")
MISSING = ("na", "n/a", "<na>", "nan", "null", "?")  # as R, pandas, databases and people write it
SPREADSHEET_ERROR = r"#(?:N/A|NV|[A-Z/0]+[!?])"


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    file = data_path(settings, "a CSV, TSV or xlsx file with the columns path and label")
    table = _read_rows(file, settings, with_sites)
    notes = []
    if "split" in table and table["split"].isna().all():
        notes.append(f"The split column of {file.name} is empty, so the splits are drawn at random.")
        del table["split"]
    lines, sources = table.index.to_numpy(), [Path(path) for path in table["path"]]

    def where(row: int) -> str:
        return f"line {lines[row]} of {file}"

    notes += left_out(_unlisted(sources, file.parent), f"having no row in {file.name}")
    if "site" in table and not with_sites:
        notes.append(
            f"The site column of {file.name} is not used. A simulation uses it with sites.split=column."
        )
    grouped = "group" in table and (table["group"] != "").any()
    if grouped and settings.keep_groups and (alone := (table["group"] == "").sum()):
        notes.append(f"Rows with no group, each taken as a group of its own: {alone:,}.")
    groups, group_names = _groups(table) if grouped else (None, [])
    return Dataset(
        sources=sources,
        labels=class_column(table["label"].tolist(), where),
        groups=groups,
        group_names=group_names,
        sites=site_column(table["site"].tolist(), where) if with_sites else None,
        splits=table["split"].to_numpy(np.int64) if "split" in table else None,
        lines=lines,
        notes=tuple(notes),
    )


def _read_rows(file: Path, settings: DataSettings, with_sites: bool) -> pd.DataFrame:
    """Checked, merged and sorted, with absolute paths."""
    headers = {role: getattr(settings, f"{role}_column") for role in ("path", "label", *OPTIONAL)}
    # A column that the user has named must be there.
    optional = [role for role in OPTIONAL if headers[role] == role and not (role == "site" and with_sites)]
    table = read_table(file, headers, optional, "Rename them, or set data.path-column and its like.")
    for role in table.columns.drop("path"):
        failed = table[role].str.fullmatch(SPREADSHEET_ERROR)
        refuse_rows(table[failed], file, f"have a formula's error as their {role}")
        # pandas and some spreadsheets write 1 as 1.0.
        table[role] = table[role].str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
        missing = table[role].str.lower().isin(MISSING) & ~table[role].isin(settings.classes)
        table[role] = table[role].mask(missing, "")
    if "group" in table:
        rounded = table["group"].str.fullmatch(r"\d[.,]\d+E\+\d+")
        refuse_rows(table[rounded], file, "have a group that a spreadsheet has rounded, as in 1.2E+15")
        table["group"] = table["group"].str.casefold()  # dividing a patient does more harm than joining two
    for role in ("path", "label", "site") if with_sites else ("path", "label"):
        refuse_rows(table[table[role] == ""], file, f"have NA or an empty {role}")
    if "split" in table:
        given, table["split"] = (table["split"] != "").any(), table["split"].str.lower().map(SPLIT_WORDS)
        refuse_rows(
            table[table["split"].isna() & given], file, "have a split other than train, validation or test"
        )
    if table["label"].nunique() == len(table) > 10:
        raise InputError(f"{file} gives every image another label. Check data.label-column.")

    folder = str(file.parent)
    table["path"] = [_absolute(path.replace("\\", "/"), folder) for path in table["path"]]
    one_row_each(table[["path", "label"]], "path", file)
    # One file under two sites or splits is a copy, which `inspect` reports.
    place = [role for role in ("path", "site", "split") if role in table]
    return one_row_each(table, place, file).sort_values(place)


def _absolute(path: str, folder: str) -> str:
    # As text, which is several times quicker than through pathlib.
    return os.path.normpath(os.path.join(folder, typed_path(path) if path[0] == "~" else path))  # noqa: PTH118


def _groups(table: pd.DataFrame) -> tuple[Integers, list[str]]:
    codes = pd.factorize(table["group"].where(table["group"] != ""))[0]
    codes = np.where(codes < 0, len(table) + np.arange(len(table)), codes)
    groups = np.asarray(pd.factorize(codes)[0], dtype=np.int64)
    return groups, table["group"].iloc[np.unique(groups, return_index=True)[1]].tolist()


def _unlisted(sources: list[Path], home: Path) -> list[Path]:
    """Images that lie beside listed ones or, below the table's folder, anywhere in the same tree."""
    listed = set(map(str, sources))
    folders = sorted(Path(folder) for folder in {path.rpartition("/")[0] or "/" for path in listed})
    if len(folders) > 1 and (tree := Path(os.path.commonpath(folders))).is_relative_to(home):
        folders = []
        for folder, below, _ in os.walk(tree):
            folders.append(Path(folder))
            below[:] = sorted(name for name in below if name[0] != "." and name.lower() not in CLUTTER)
    readable = (folder for folder in folders if os.access(folder, os.R_OK) and folder.is_dir())
    entries = (entry for folder in readable for entry in visible(folder))
    return [entry for entry in entries if str(entry) not in listed and is_image_file(entry)]
