"""A folder per class, either directly or inside train, val and test folders."""

import numpy as np

from iff_fcu_app.core.config import MAX_IMAGES, DataSettings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.data.dataset import Dataset, Progress
from iff_fcu_app.data.files import FORMATS, data_path, left_out, visible, walk
from iff_fcu_app.data.readers.names import SPLIT_WORDS, class_column


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    root = data_path(settings, "a folder that holds one folder of images per class")
    images, others = walk(root)
    if len(images) > MAX_IMAGES:
        raise InputError(f"{root} holds over {MAX_IMAGES:,} images, the limit. Move some out.")
    depth = len(root.parts)
    tops = {image.parts[depth] for image in images if len(image.parts) > depth + 1}
    split_folders = sorted(name for name in tops if name.lower() in SPLIT_WORDS)
    if split_folders and (class_folders := sorted(tops.difference(split_folders))):
        raise InputError(
            f"{root} has folders named as splits ({abridged(split_folders)}) beside others "
            f"({abridged(class_folders)}). Keep only split folders there, or only class folders."
        )
    level = depth + bool(split_folders)  # of the class in a path's parts
    loose = [image for image in images if len(image.parts) <= level + 1]
    images = [image for image in images if len(image.parts) > level + 1]
    if not images:
        raise InputError(
            f"{root} has no class folder with {FORMATS} files. Put each class's images in a folder "
            "of its name, or list them in a table and set data.format=table."
        )
    labels = [image.parts[level] for image in images]
    used = set(labels) | set(split_folders)
    empty = [entry for entry in visible(root) if entry.is_dir() and entry.name not in used]
    splits = [SPLIT_WORDS[image.parts[depth].lower()] for image in images] if split_folders else None
    return Dataset(
        sources=images,
        labels=class_column(labels, lambda row: str(images[row].parent)),
        splits=None if splits is None else np.array(splits),
        notes=(
            *left_out(loose, "being in no class's folder"),
            *left_out(others, f"not being {FORMATS} files"),
            *left_out(empty, "holding no image of a class"),
        ),
    )
