"""Finds the files that a table names by a bare ID, by a file's name, or by any other ending of a path."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.dataset import DataWarning
from iff_fcu_app.data.files import (
    NIFTI_SUFFIXES,
    SUFFIXES,
    is_image_file,
    visible,
    visible_files,
    without_image_suffix,
)

MOST_SEARCHED = 300_000  # the files that are looked at for a hint


def look_up(names: Sequence[str], files: Iterable[str]) -> list[list[str]]:
    """Return, for each of the `names`, the `files` whose paths end in it, with or without their suffix."""
    wanted = set(names)
    depths = {name.count("/") + 1 for name in wanted}
    found = defaultdict(list)
    for file in files:
        has_suffix = file.lower().endswith((*SUFFIXES, *NIFTI_SUFFIXES))
        for path in (file, without_image_suffix(file)) if has_suffix else (file,):
            steps = path.split("/")
            for ending in {"/".join(steps[-depth:]) for depth in depths} & wanted:
                found[ending].append(file)
    return [found.get(name, []) for name in names]


def where_they_seem_to_be(sources: Sequence[Path], table: Path) -> str:
    """Return the error's text for a `table` in which no row has found its file, given their `sources`."""
    fault = f"None of the {len(sources):,} rows of {table} finds its file. The first leads to {sources[0]}."
    # A sample is enough, though only a few of the images may have been downloaded.
    names = list({source.name for source in sources[:: 1 + len(sources) // MOST_SEARCHED]})
    for folder in (table.parent, table.parent.parent):
        files: list[str] = []
        with suppress(InputError):  # a folder that cannot be listed ends the search
            files.extend(map(str, islice(visible_files(folder, set()), MOST_SEARCHED)))
        if found := [file for matches in look_up(names, files) for file in matches]:
            place = os.path.commonpath([file.rpartition("/")[0] for file in found])
            remedy = f"Add --set {shlex.quote(f'data.images={place}')}"
            return f"{fault} Files with such names lie in {place}, as {found[0]} does. {remedy}"
    return f"{fault} Check data.path-column, or name the images' folder with --set data.images=FOLDER."


def files_by_id(folder: Path, official: str) -> tuple[dict[str, Path], tuple[DataWarning, ...]]:
    """Return the images in `folder` by their names without a suffix, and a warning if two share one.

    Of such a pair, the file with the `official` suffix is used.
    """
    files: dict[str, Path] = {}
    unused = []
    for file in sorted(
        filter(is_image_file, visible(folder)), key=lambda file: file.suffix.lower() == official
    ):
        if file.stem in files:
            unused.append(files[file.stem].name)
        files[file.stem] = file
    text = (
        f"Files that are left out because another has the same ID: {len(unused):,}. A {official} file goes "
        "first. Keep one file for each ID."
    )
    return files, (DataWarning(text, unused),) if unused else ()
