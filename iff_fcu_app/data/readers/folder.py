"""Reads a folder that holds one folder per class, either directly or inside train, val and test folders."""

from pathlib import Path

import numpy as np

from iff_fcu_app.core.config import MAX_IMAGES, DataSettings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.data.dataset import Dataset, Progress
from iff_fcu_app.data.files import FORMATS, data_path, left_out, visible, walk
from iff_fcu_app.data.readers.names import SPLIT_WORDS, class_column


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """List the images in the class folders, with their splits if folders give those too.

    Args:
        settings: The data's settings, whose path names the top folder.
        with_sites: Is ignored, since folders name no sites.
        progress: Is not called.
    """
    root = data_path(settings, "a folder that holds one folder of images per class")
    images, others = walk(root)
    if len(images) > MAX_IMAGES:
        raise InputError(f"{root} holds over {MAX_IMAGES:,} images, the limit. Move some out.")
    split_folders = _split_folders(root, images)
    # The levels are positions in a path's parts.
    top_level = len(root.parts)
    class_level = top_level + 1 if split_folders else top_level
    loose = [image for image in images if len(image.parts) <= class_level + 1]
    images = [image for image in images if len(image.parts) > class_level + 1]
    if not images:
        raise InputError(
            f"{root} has no class folder with {FORMATS} files. Put each class's images in a folder "
            "of its name, or list them in a table and set data.format=table."
        )
    labels = [image.parts[class_level] for image in images]
    used = set(labels) | set(split_folders)
    empty = [entry for entry in visible(root) if entry.is_dir() and entry.name not in used]
    splits = None
    if split_folders:
        splits = np.array([SPLIT_WORDS[image.parts[top_level].lower()] for image in images])
    return Dataset(
        sources=images,
        labels=class_column(labels, lambda row: str(images[row].parent)),
        splits=splits,
        notes=(
            *left_out(loose, "being in no class's folder"),
            *left_out(others, f"not being {FORMATS} files"),
            *left_out(empty, "holding no image of a class"),
        ),
    )


def _split_folders(root: Path, images: list[Path]) -> list[str]:
    """Return the folders in `root` that hold images and are named as splits. Refuse a mix with others."""
    level = len(root.parts)
    top_folders = {image.parts[level] for image in images if len(image.parts) > level + 1}
    split_folders = sorted(name for name in top_folders if name.lower() in SPLIT_WORDS)
    class_folders = sorted(top_folders.difference(split_folders))
    if split_folders and class_folders:
        raise InputError(
            f"{root} has folders named as splits ({abridged(split_folders)}) beside others "
            f"({abridged(class_folders)}). Keep only split folders there, or only class folders."
        )
    return split_folders
