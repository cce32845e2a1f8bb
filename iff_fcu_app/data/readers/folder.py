"""Reads a folder that holds one folder per class, either directly or inside folders of sites and splits."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from iff_fcu_app.core.config import MAX_IMAGES, DataSettings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.data.dataset import Dataset, DataWarning, Progress
from iff_fcu_app.data.files import data_path, exclusion, formats, left_out, visible, walk
from iff_fcu_app.data.readers.names import SPLIT_WORDS, class_column, folders_above, group_column, site_column
from iff_fcu_app.data.readers.value_maps import caught_by_star, mapped

LIKE_A_SPLIT = re.compile(
    r"(?:.*[\W_])?(?:train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?:[\W_\d].*|set|data)?"
)
LIKE_FILES = re.compile(
    r"(?:images?|imgs?|masks?|labels?|annotations?|data|dicom)(?:[\W_]*(?:part)?[\W_]*\d+)?"
)


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """List the images in the class folders, with their sites and splits if folders give those too.

    Args:
        settings: The data's settings, whose path names the top folder.
        with_sites: Whether a level of folders above the classes names the sites.
        progress: Is not called.
    """
    root = data_path(settings, "a folder that holds one folder of images per class")
    found, others = walk(root, bool(settings.volume_size))
    if len(found) > MAX_IMAGES:
        raise InputError(f"{root} holds over {MAX_IMAGES:,} images, the limit. Move some out.")
    is_excluded = exclusion(settings.exclude)
    # For each image, the folders between the top one and itself.
    folders = {
        image: steps[:-1]
        for image in found
        if not is_excluded("/".join(steps := image.parts[len(root.parts) :]))
    }
    notes = left_out([image for image in found if image not in folders], "by data.exclude")
    levels = _levels(root, set(folders.values()), with_sites, settings.split_map)
    loose = [image for image, steps in folders.items() if len(steps) <= levels["label"]]
    folders = {image: steps for image, steps in folders.items() if len(steps) > levels["label"]}
    if not folders:
        layout = "SITE/CLASS, as sites.split=column asks," if with_sites else "of its name,"
        suffixes = sorted({file.suffix.lower() for file in others if file.suffix})
        raise InputError(
            f"{root} has no class folder with {formats(bool(settings.volume_size))} files. Put each class's "
            f"images in a folder {layout} or list them in a table and set data.format=table."
            + (
                f" Its {len(others):,} other files ({abridged(suffixes, 5)}) cannot be read."
                if others
                else ""
            )
        )
    used = {steps[0] for steps in folders.values()}
    empty = [entry for entry in visible(root) if entry.is_dir() and entry.name not in used]

    columns = {
        role: {image: steps[level] for image, steps in folders.items()} for role, level in levels.items()
    }
    images = list(folders)
    caught = caught_by_star(columns["label"].values(), settings.label_map)
    for role, names in (("label", settings.label_map), ("split", settings.split_map)):
        if role in columns:
            new_names = mapped(columns[role].values(), names)
            columns[role] = {image: new_names[name] or "" for image, name in columns[role].items()}
            notes += left_out([image for image in images if not columns[role][image]], f"by data.{role}-map")
            if not (images := [image for image in images if columns[role][image]]):
                raise InputError(
                    f"data.{role}-map leaves out every image. Compare it with the folders' names."
                )
    values = {role: [column[image] for image in images] for role, column in columns.items()}

    def where(row: int) -> str:
        return str(images[row].parent)

    groups = None
    group_names: list[str] = []
    if settings.group_folder:
        groups, group_names = group_column(folders_above(map(str, images), settings.group_folder))
    return Dataset(
        sources=images,
        labels=class_column(values["label"], where),
        groups=groups,
        group_names=group_names,
        sites=site_column(values["site"], where) if with_sites else None,
        splits=np.array([SPLIT_WORDS[name.lower()] for name in values["split"]])
        if "split" in values
        else None,
        notes=(
            *notes,
            *left_out(loose, "being in no class's folder"),
            *left_out(others, f"not being {formats(bool(settings.volume_size))} files"),
            *left_out(empty, "holding no image of a class"),
        ),
        caught_by_star=caught,
        warnings=_doubts([folders[image][levels["label"] :] for image in images], set(values["label"])),
    )


def _levels(
    root: Path, paths: set[tuple[str, ...]], with_sites: bool, split_map: Mapping[str, str]
) -> dict[str, int]:
    """Return the position in the folders' `paths` of the `label`, and of any `site` and `split`."""
    roles = ["site", "label"] if with_sites else ["label"]
    for level in range(len(roles)):
        new_names = mapped((path[level] for path in paths if len(path) > level), split_map)
        splits = sorted(name for name, new in new_names.items() if new is None or new.lower() in SPLIT_WORDS)
        others = sorted(new_names.keys() - set(splits))
        if splits and others:
            raise InputError(
                f"{root} has folders named as splits ({abridged(splits)}) beside others "
                f"({abridged(others)}). Keep only split folders there, or only class folders, or name the "
                "others in data.split-map."
            )
        if splits:
            roles.insert(level, "split")
            break
    return {role: level for level, role in enumerate(roles)}


def _doubts(paths: Sequence[tuple[str, ...]], classes: set[str]) -> tuple[DataWarning, ...]:
    """Return a warning if the `classes` seem to be something else. The `paths` begin at their folders."""
    subfolders: dict[str, set[str]] = defaultdict(set)
    for path in set(paths):
        subfolders[path[0]].update(path[1:2])
    shared, every = set.intersection(*subfolders.values()), set.union(*subfolders.values())
    if names := sorted(name for name in classes if LIKE_A_SPLIT.fullmatch(name.lower())):
        text = (
            f"The folders {abridged(names, 4)} are taken for classes, but are named like splits. If they "
            "are, say "
            f'so in data.split-map, as in "{names[0]}" = "{_split_like(names[0])}".'
        )
        return (DataWarning(text),)
    if len(subfolders) > 1 and len(shared) > max(1, len(every) / 2):
        text = (
            f"The folders {abridged(sorted(subfolders), 4)} are taken for classes, but they all hold the "
            "same subfolders, which may be the real classes. If the upper folders are sites, set "
            "sites.split=column."
        )
        return (DataWarning(text, sorted(shared)),)
    if names := sorted(name for name in classes if LIKE_FILES.fullmatch(name.lower())):
        text = (
            f"The folders {abridged(names, 4)} are taken for classes, but are named like mere folders of "
            "files. Check data.path, or list the images in a table."
        )
        return (DataWarning(text),)
    return ()


def _split_like(name: str) -> str:
    if "train" in name.lower():
        return "train"
    return "test" if "test" in name.lower() else "validation"
