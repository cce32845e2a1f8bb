"""Reads a CSV, TSV or xlsx table that has one row per image."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import pandas as pd

from iff_fcu_app.core.config import MISSING, DataSettings
from iff_fcu_app.core.config_io import typed_path
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.core.tasks.task import AnnotationKind
from iff_fcu_app.data.dataset import Annotation, Dataset, NameColumn, Progress
from iff_fcu_app.data.files import data_path, exclusion, is_image_file, is_visible, left_out, visible, walk
from iff_fcu_app.data.readers.annotations import FOREGROUND, NO_FINDING, findings_in, unlabelled, with_classes
from iff_fcu_app.data.readers.label_tables import (
    marked_class,
    one_row_each,
    read_table,
    refuse_rows,
    zero_or_one,
)
from iff_fcu_app.data.readers.lookup import look_up
from iff_fcu_app.data.readers.names import (
    SPLIT_WORDS,
    Where,
    class_column,
    folders_above,
    group_column,
    site_column,
)
from iff_fcu_app.data.readers.value_maps import WHOLE_NUMBER, caught_by_star, mapped

OPTIONAL = ("site", "group", "split")
SPREADSHEET_ERROR = r"#(?:N/A|NV|[A-Z/0]+[!?])"
MOST_FOLDERS_SHOWN = 12
NAME_THE_MASKS = "Name yours in data.path-column, data.mask-column and their like."
NAME_THE_COLUMNS = (
    "Name yours in data.path-column, data.label-column and their like. If each class has a column of 0 and "
    "1, list those columns in data.class-columns."
)

# For each kind of annotation, what is wrong with a row that has none, and the remedy.
EMPTY = {
    "class": (
        "have NA or an empty label",
        'Correct or remove them, or give the empty label a class in data.label-map, as in "" = "normal".',
    ),
    "findings": (
        "have NA or an empty label, which could mean no finding or no reading",
        'Write No Finding there, or say so in data.label-map, as in "" = "No Finding".',
    ),
    "mask": ("name no mask", "Give an image with no object a mask that is all 0, or remove its row."),
    "text": ("have NA or an empty label", "Correct or remove them."),
}


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """List the table's images with their labels, and with their groups and splits if it gives those.

    Args:
        settings: The data's settings, which name the table's file and its columns.
        with_sites: Whether to read each image's site. The table must then have a site column.
        progress: Is not called.
    """
    annotation = find_task(settings.task).annotation
    columns = f"path and {'mask' if annotation == 'mask' else 'label'}"
    file = data_path(settings, f"a CSV, TSV or xlsx file with the columns {columns}")
    table = _read_columns(file, settings, with_sites, annotation)
    _tidy_cells(table, file, (*settings.classes, *settings.label_map, *settings.class_columns))
    caught = caught_by_star(table["label"], settings.label_map) if annotation == "class" else ""
    table, notes = _checked_rows(table, file, settings, with_sites, annotation)
    all_rows_used = not notes
    if "split" in table and table["split"].isna().all():
        notes.append(f"The split column of {file.name} is empty, so the splits are drawn at random.")
        del table["split"]
    listed_as = []
    if settings.images:
        table, unlisted, note = _looked_up(table, file, settings)
        listed_as, notes = table["name"].tolist(), notes + note
    else:
        unlisted = _unlisted(list(map(Path, table["path"])), file.parent)
    if settings.group_folder:
        if "group" in table and (table["group"] != "").any():
            raise InputError(
                f"Both data.group-folder and the column '{settings.group_column}' of {file} give the "
                "patients. "
                'Drop the first, or ignore the column with data.group-column = "".'
            )
        table["group"] = folders_above(table["path"], settings.group_folder)
    lines = table.index.to_numpy()
    sources = list(map(Path, table["path"]))

    def where(row: int) -> str:
        return f"line {lines[row]} of {file}"

    labels, annotations = _labels(table["label"].tolist(), file, settings, annotation, where)
    if all_rows_used:  # or else the files of the other rows would be among these
        is_excluded, masks = exclusion(settings.exclude), set(annotations)
        unlisted = [each for each in unlisted if not (is_excluded(str(each)) or each in masks)]
        notes += left_out(unlisted, f"having no row in {file.name}")
    if "site" in table and not with_sites:
        notes.append(
            f"The site column of {file.name} is not used. A simulation uses it with sites.split=column."
        )
    groups = None
    group_names: list[str] = []
    if "group" in table and (table["group"] != "").any():
        groups, group_names = group_column(table["group"].tolist())
        ungrouped = (table["group"] == "").sum()
        if settings.keep_groups and ungrouped:
            notes.append(f"Rows with no group, each taken as a group of its own: {ungrouped:,}.")
    return Dataset(
        sources=sources,
        labels=labels,
        annotations=annotations,
        groups=groups,
        group_names=group_names,
        sites=site_column(table["site"].tolist(), where) if with_sites else None,
        splits=table["split"].to_numpy("int64") if "split" in table else None,
        lines=lines,
        listed_as=listed_as,
        has_unread_sites=not with_sites and "site" in table and (table["site"] != "").any(),
        caught_by_star=caught,
        notes=tuple(notes),
    )


def column_of(settings: DataSettings, dataset: Dataset, header: str) -> list[str]:
    """Return what the table's column `header` says of each image in `dataset`."""
    table = read_table(Path(settings.path), {"path": settings.path_column, "value": header})
    return list(table["value"].reindex(dataset.lines, fill_value=""))


def _labels(
    cells: list[str], file: Path, settings: DataSettings, annotation: AnnotationKind, where: Where
) -> tuple[NameColumn, Sequence[Annotation]]:
    """Return the dataset's labels and annotations, given the `cells` of its column of labels or of masks."""
    if annotation == "class":
        return class_column(cells, where), ()
    if annotation == "text":
        return unlabelled(settings.classes, len(cells)), cells
    if annotation == "mask":
        masks = [
            Path(_absolute(cell.replace("\\", "/"), settings.masks or str(file.parent))) for cell in cells
        ]
        return unlabelled(settings.classes or [FOREGROUND], len(cells)), masks
    if settings.class_columns:
        names = [name for name in settings.class_columns if name.casefold() not in NO_FINDING]
        marked = [set(compress(settings.class_columns, map(int, cell[1:]))) for cell in cells]
        return unlabelled(names, len(cells)), [
            tuple(name for name in names if name in each) for each in marked
        ]
    findings = findings_in(cells, settings.label_map)
    return with_classes([findings[cell] for cell in cells], settings, where)


def _checked_rows(
    table: pd.DataFrame, file: Path, settings: DataSettings, with_sites: bool, annotation: AnnotationKind
) -> tuple[pd.DataFrame, list[str]]:
    """Return the rows of `table`, checked, merged and sorted, and notes on the rows that are left out.

    The paths are absolute, unless they are to be looked up in `data.images`.
    """
    table["path"] = table["path"].str.replace("\\", "/")
    excluded = table["path"].map(exclusion(settings.exclude))
    table, notes = _without(table, excluded, "data.exclude", file)
    # Findings are renamed one by one, later.
    label_map = {} if annotation == "findings" else settings.label_map
    for role, names in (("label", label_map), ("split", settings.split_map)):
        if names and role in table:
            table[role] = table[role].map(mapped(table[role], names))
            table, note = _without(table, table[role].isna(), f"data.{role}-map", file)
            notes += note
    for role in ("path", "site") if with_sites else ("path",):
        refuse_rows(table[table[role] == ""], file, f"have NA or an empty {role}")
    if not (annotation == "findings" and "" in settings.label_map):
        refuse_rows(table[table["label"] == ""], file, *EMPTY[annotation])
    if "split" in table:
        _number_splits(table, file)
    if annotation == "class" and len(table) > 10 and table["label"].nunique() == len(table):
        raise InputError(f"{file} gives every image another label. Check data.label-column.")

    if settings.images:
        table["path"] = table["path"].str.replace(WHOLE_NUMBER, r"\1", regex=True).map(os.path.normpath)
    else:
        table["path"] = [_absolute(path, str(file.parent)) for path in table["path"]]
    one_row_each(table[["path", "label"]], "path", file)  # this refuses a file that has two labels
    # One file under two sites or splits is a copy, which `inspect` reports.
    place = [role for role in ("path", "site", "split") if role in table]
    return one_row_each(table, place, file).sort_values(place), notes


def _read_columns(
    file: Path, settings: DataSettings, with_sites: bool, annotation: AnnotationKind
) -> pd.DataFrame:
    """Return the columns that `settings` name, by their roles. Those of classes or masks become `label`."""
    roles = ("path", *OPTIONAL) if settings.class_columns else ("path", "label", *OPTIONAL)
    headers = {role: header for role in roles if (header := getattr(settings, f"{role}_column"))}
    if annotation == "mask":
        headers["label"] = settings.mask_column
    # A column that the user has named must be there too.
    optional = [
        role for role in OPTIONAL if headers.get(role) == role and not (with_sites and role == "site")
    ]
    marks = {f"class {name}": name for name in settings.class_columns}
    table = read_table(
        file, headers | marks, optional, NAME_THE_MASKS if annotation == "mask" else NAME_THE_COLUMNS
    )
    if marks and annotation == "findings":
        table["label"] = _marks(table, list(marks), file, settings)
    elif marks:
        names = dict(enumerate(settings.class_columns)) | {-1: ""}
        table["label"] = marked_class(table, list(marks), file).map(names)
    return table.drop(columns=list(marks))


def _marks(table: pd.DataFrame, columns: list[str], file: Path, settings: DataSettings) -> pd.Series:
    """Return the 0 or 1 in each of the `columns` as one text for each row, after `data.label-map`."""
    marks = pd.Series("#", table.index)  # so that no row is taken for an empty one, or for a number
    for name in columns:
        values = zero_or_one(table[name].map(mapped(table[name], settings.label_map)).fillna(""))
        remedy = 'Correct them, or say what they mean in data.label-map, as in "-1" = "0" and "" = "0".'
        refuse_rows(table[values.isna()], file, f"have neither 0 nor 1 for the {name}", remedy)
        marks += values.astype(int).astype(str)
    return marks


def _without(
    table: pd.DataFrame, unwanted: pd.Series, key: str, file: Path
) -> tuple[pd.DataFrame, list[str]]:
    """Return `table` without its `unwanted` rows, and a note that the setting `key` has left them out."""
    if unwanted.all():
        raise InputError(f"{key} leaves out every row of {file}. Compare it with the table's values.")
    if not unwanted.any():
        return table, []
    return table[~unwanted].copy(), [f"Left out by {key}: {unwanted.sum():,} of the rows of {file.name}."]


def _tidy_cells(table: pd.DataFrame, file: Path, known: Sequence[str]) -> None:
    """Undo, in place, what spreadsheets do to cells, and refuse the cells that are beyond repair.

    A word such as NA becomes an empty cell, unless it is among the `known` labels.
    """
    for role in table.columns.drop("path"):
        failed = table[role].str.fullmatch(SPREADSHEET_ERROR)
        refuse_rows(table[failed], file, f"have a formula's error as their {role}")
        table[role] = table[role].str.replace(WHOLE_NUMBER, r"\1", regex=True)
        missing = table[role].str.lower().isin(MISSING) & ~table[role].isin(known)
        table[role] = table[role].mask(missing, "")
    if "group" in table:
        rounded = table["group"].str.fullmatch(r"\d[.,]\d+E\+\d+")
        refuse_rows(table[rounded], file, "have a group that a spreadsheet has rounded, as in 1.2E+15")
        table["group"] = table["group"].str.casefold()  # dividing a patient does more harm than joining two


def _number_splits(table: pd.DataFrame, file: Path) -> None:
    """Replace each split's name, in place, by its position in SPLITS. An all-empty column becomes NaN."""
    names = table["split"]
    table["split"] = names.str.lower().map(SPLIT_WORDS)
    if (names != "").any():
        unknown = table["split"].isna()
        found = abridged([f"{name!r:.40}" for name in names[unknown].unique()], 5)
        remedy = (
            f'They have {found}. Correct them, name their splits in data.split-map, as in "0" = "train", or '
            'ignore the column with data.split-column = "".'
        )
        refuse_rows(table[unknown], file, "have a split other than train, validation or test", remedy)


def _looked_up(
    table: pd.DataFrame, file: Path, settings: DataSettings
) -> tuple[pd.DataFrame, list[Path], list[str]]:
    """Find the file in `data.images` that each row of `table` names.

    Returns:
        The rows with their files as `path` and their own texts as `name`, the images that no row names, and
        notes for the user.
    """
    folder = Path(settings.images)
    if not folder.is_dir():
        raise InputError(f"data.images: {folder} is not a folder. Name the one that holds the images.")
    is_excluded = exclusion(settings.exclude)
    images = list(map(str, walk(folder, bool(settings.volume_size))[0]))
    paths = []
    for (line, name), matches in zip(
        table["path"].items(), look_up(table["path"].tolist(), images), strict=True
    ):
        found = [match for match in matches if not is_excluded(match)] or matches[:1]
        direct = _absolute(name, settings.images)  # which is also where a missing file should have been
        if len(found) > 1 and direct not in found:
            raise InputError(
                f"Line {line} of {file} names '{name}', which fits several files: {abridged(found, 3)}. Name "
                "a narrower folder in data.images, or leave some out by data.exclude."
            )
        paths.append(found[0] if len(found) == 1 else direct)
    table = table.assign(name=table["path"], path=paths)
    table, notes = _without(table, table["path"].map(is_excluded), "data.exclude", file)
    one_row_each(table[["path", "label"]], "path", file)  # two rows may spell one file in two ways
    used = set(paths).intersection(images)
    below = Counter(
        path.removeprefix(f"{folder}/").rpartition("/")[0].partition("/")[0] or "." for path in sorted(used)
    )
    if 1 < len(below) <= MOST_FOLDERS_SHOWN:  # a folder of overlays may have stood in for missing images
        counts = [f"{count:,} in {name}" for name, count in below.items()]
        notes.append(f"The rows' files lie in several folders of data.images: {', '.join(counts)}.")
    return table, list(map(Path, sorted(set(images) - used))), notes


def _absolute(path: str, folder: str) -> str:
    """Return `path` made absolute from `folder`. It works on text, which is far quicker than pathlib."""
    expanded = typed_path(path) if path[0] == "~" else path
    return os.path.normpath(os.path.join(folder, expanded))  # noqa: PTH118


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
