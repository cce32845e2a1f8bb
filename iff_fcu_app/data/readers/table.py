"""Reads a CSV, TSV or xlsx table that has one row per image."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.core.config_io import typed_path
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.dataset import Dataset, Integers, Progress
from iff_fcu_app.data.files import data_path, is_image_file, is_visible, left_out, visible
from iff_fcu_app.data.readers.label_tables import one_row_each, read_table, refuse_rows
from iff_fcu_app.data.readers.names import SPLIT_WORDS, class_column, site_column

OPTIONAL = ("site", "group", "split")
MISSING = ("na", "n/a", "<na>", "nan", "null", "?")  # as R, pandas, databases and people write it
SPREADSHEET_ERROR = r"#(?:N/A|NV|[A-Z/0]+[!?])"


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """List the table's images with their labels, and with their groups and splits if it gives those.

    Args:
        settings: The data's settings, which name the table's file and its columns.
        with_sites: Whether to read each image's site. The table must then have a site column.
        progress: Is not called.
    """
    file = data_path(settings, "a CSV, TSV or xlsx file with the columns path and label")
    table = _read_rows(file, settings, with_sites)
    notes = []
    if "split" in table and table["split"].isna().all():
        notes.append(f"The split column of {file.name} is empty, so the splits are drawn at random.")
        del table["split"]
    lines = table.index.to_numpy()
    sources = [Path(path) for path in table["path"]]

    def where(row: int) -> str:
        return f"line {lines[row]} of {file}"

    notes += left_out(_unlisted(sources, file.parent), f"having no row in {file.name}")
    if "site" in table and not with_sites:
        notes.append(
            f"The site column of {file.name} is not used. A simulation uses it with sites.split=column."
        )
    groups = None
    group_names: list[str] = []
    if "group" in table and (table["group"] != "").any():
        groups, group_names = _groups(table)
        ungrouped = (table["group"] == "").sum()
        if settings.keep_groups and ungrouped:
            notes.append(f"Rows with no group, each taken as a group of its own: {ungrouped:,}.")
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
    """Return the table's rows, checked, merged and sorted, and with absolute paths."""
    headers = {role: getattr(settings, f"{role}_column") for role in ("path", "label", *OPTIONAL)}
    required = ("path", "label", "site") if with_sites else ("path", "label")
    # A column that the user has named must be there too.
    optional = [role for role in OPTIONAL if headers[role] == role and role not in required]
    table = read_table(file, headers, optional, "Rename them, or set data.path-column and its like.")
    _tidy_cells(table, file, settings.classes)
    for role in required:
        refuse_rows(table[table[role] == ""], file, f"have NA or an empty {role}")
    if "split" in table:
        _number_splits(table, file)
    if len(table) > 10 and table["label"].nunique() == len(table):
        raise InputError(f"{file} gives every image another label. Check data.label-column.")

    folder = str(file.parent)
    table["path"] = [_absolute(path.replace("\\", "/"), folder) for path in table["path"]]
    one_row_each(table[["path", "label"]], "path", file)  # this refuses a file that has two labels
    # One file under two sites or splits is a copy, which `inspect` reports.
    place = [role for role in ("path", "site", "split") if role in table]
    return one_row_each(table, place, file).sort_values(place)


def _tidy_cells(table: pd.DataFrame, file: Path, classes: tuple[str, ...]) -> None:
    """Undo, in place, what spreadsheets do to cells, and refuse the cells that are beyond repair.

    A word such as NA becomes an empty cell, unless it is one of the `classes`.
    """
    for role in table.columns.drop("path"):
        failed = table[role].str.fullmatch(SPREADSHEET_ERROR)
        refuse_rows(table[failed], file, f"have a formula's error as their {role}")
        # pandas and some spreadsheets write 1 as 1.0.
        table[role] = table[role].str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
        missing = table[role].str.lower().isin(MISSING) & ~table[role].isin(classes)
        table[role] = table[role].mask(missing, "")
    if "group" in table:
        rounded = table["group"].str.fullmatch(r"\d[.,]\d+E\+\d+")
        refuse_rows(table[rounded], file, "have a group that a spreadsheet has rounded, as in 1.2E+15")
        table["group"] = table["group"].str.casefold()  # dividing a patient does more harm than joining two


def _number_splits(table: pd.DataFrame, file: Path) -> None:
    """Replace each split's name, in place, by its position in SPLITS. An all-empty column becomes NaN."""
    has_splits = (table["split"] != "").any()
    table["split"] = table["split"].str.lower().map(SPLIT_WORDS)
    if has_splits:
        refuse_rows(table[table["split"].isna()], file, "have a split other than train, validation or test")


def _absolute(path: str, folder: str) -> str:
    """Return `path` made absolute from `folder`. It works on text, which is far quicker than pathlib."""
    expanded = typed_path(path) if path[0] == "~" else path
    return os.path.normpath(os.path.join(folder, expanded))  # noqa: PTH118


def _groups(table: pd.DataFrame) -> tuple[Integers, list[str]]:
    """Return the number of each row's group, and the groups' names by number."""
    codes, _ = pd.factorize(table["group"].where(table["group"] != ""))
    # A row with no group has the code -1. It gets a code of its own, and all codes are then renumbered.
    codes = np.where(codes < 0, len(table) + np.arange(len(table)), codes)
    groups = np.asarray(pd.factorize(codes)[0], dtype=np.int64)
    _, first_rows = np.unique(groups, return_index=True)
    return groups, table["group"].iloc[first_rows].tolist()


def _unlisted(sources: list[Path], table_folder: Path) -> list[Path]:
    """Return the images that the table does not list, although they lie near those that it does."""
    listed = set(map(str, sources))
    unlisted = []
    for folder in _folders_to_search(listed, table_folder):
        if os.access(folder, os.R_OK) and folder.is_dir():
            unlisted += [path for path in visible(folder) if str(path) not in listed and is_image_file(path)]
    return unlisted


def _folders_to_search(listed: set[str], table_folder: Path) -> list[Path]:
    """Return the folders of the `listed` images, or their whole tree if that lies in the table's folder."""
    parents = {path.rpartition("/")[0] or "/" for path in listed}
    folders = sorted(map(Path, parents))
    if len(folders) < 2:
        return folders
    tree = Path(os.path.commonpath(folders))
    if not tree.is_relative_to(table_folder):
        return folders
    whole_tree = []
    for folder, subfolders, _ in os.walk(tree):
        whole_tree.append(Path(folder))
        subfolders[:] = sorted(filter(is_visible, subfolders))  # os.walk enters only these, in this order
    return whole_tree
