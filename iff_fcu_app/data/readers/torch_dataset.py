"""Reads the PyTorch Datasets that a user's own function returns. docs/data.md says what it may return."""

import hashlib
import threading
from collections.abc import Iterator, Mapping, Sized
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import MAX_CLASSES, MAX_IMAGES, MAX_SITES, DataSettings, short_name
from iff_fcu_app.core.errors import InputError, describe_unknown
from iff_fcu_app.core.plugins import explaining_errors
from iff_fcu_app.core.sites import in_natural_order
from iff_fcu_app.data.dataset import SPLITS, TEST, TRAIN, Dataset, EmbeddedImage, NameColumn, Progress

IMAGE_KEYS = ("image", "img")  # as on the Hugging Face Hub
SPLIT_KEYS = {name: position for position, name in enumerate(SPLITS)} | {"val": 1, "valid": 1}


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """Call the user's function, and list every item of its Datasets.

    Args:
        settings: The data's settings. The function gets their path, if they have one.
        with_sites: Whether the data must name its sites, which it does by a list of Datasets.
        progress: Is told how many items have been read.
    """
    name = short_name(settings.format)
    function = registry.user_object("data format", settings.format, "--set data.format=")
    with explaining_errors(f"Reading {name}"):
        returned = function(settings.path) if settings.path else function()
        pieces = list(_pieces(returned, name, settings))
        total = sum(len(piece.dataset) for piece in pieces)
        if not 0 < total <= MAX_IMAGES:
            raise InputError(f"{name} returns {total:,} images. It must return from 1 to {MAX_IMAGES:,}.")
        sites = _sites(pieces, name, with_sites)
        sources, labels, groups = [], [], []
        for piece in pieces:
            for source, label, group in piece.items():
                sources.append(source)
                labels.append(label)
                groups.append(group.casefold() or f"\0{source}")  # an image with no group has its own
                if len(sources) % 1000 == 0 or len(sources) == total:
                    progress("Reading the dataset", len(sources), total)
    group_names, group_codes = np.unique(np.array(groups, object), return_inverse=True)
    has_groups = not all(group.startswith("\0") for group in group_names)
    splits = np.repeat([piece.split for piece in pieces], [len(piece.dataset) for piece in pieces])
    return Dataset(
        sources=sources,
        labels=_classes(labels, getattr(pieces[0].dataset, "classes", ()), name),
        groups=group_codes if has_groups else None,
        group_names=group_names.tolist() if has_groups else (),
        sites=sites,
        splits=splits if splits.any() else None,
        test_has_no_site=sites is not None and any(piece.site is None for piece in pieces),
    )


class _Piece:
    """One of the user's Datasets. Indexing this object gives an item's pixels.

    Args:
        dataset: The Dataset.
        split: Its position in SPLITS.
        site: The number of its site, from 1, or None if it names no site.
        settings: The data's settings, which name the keys of an item's label and group.
    """

    def __init__(self, dataset: Any, split: int, site: int | None, settings: DataSettings) -> None:
        self.dataset, self.split, self.site = dataset, split, site
        self._name = SPLITS[split] if site is None else f"site-{site}/{SPLITS[split]}"
        self._settings = settings
        self._lock = threading.Lock()  # images are decoded in threads, which a Dataset need not allow

    def __getitem__(self, row: int) -> NDArray[np.uint8]:
        with self._lock:
            return self._item(row)[0]

    def items(self) -> Iterator[tuple[EmbeddedImage, Any, str]]:
        """Yield each item's image, its label, and its group, which may be empty."""
        for row in range(len(self.dataset)):
            pixels, label, group = self._item(row)
            if row < 10 and not np.array_equal(pixels, self[row]):
                raise InputError(
                    f"{self._name}[{row}] is another image each time that it is read. Drop the Dataset's "
                    "random transforms, and use train.augment."
                )
            stamp = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()
            yield EmbeddedImage(self._name, stamp, row, lambda: self), label, group

    def _item(self, row: int) -> tuple[NDArray[np.uint8], Any, str]:
        item, place = self.dataset[row], f"{self._name}[{row}]"
        label_key, group = self._settings.label_column, None
        if isinstance(item, Mapping):
            image_key = next((key for key in IMAGE_KEYS if key in item), None)
            if image_key is None or label_key not in item:
                raise InputError(
                    f"{place} has the keys {', '.join(map(str, item))}. It needs 'image' or 'img', and "
                    f"'{label_key}'. data.label-column can name another key for the label."
                )
            image, label, group = item[image_key], item[label_key], item.get(self._settings.group_column)
        elif isinstance(item, tuple | list) and len(item) == 2:
            image, label = item
        else:
            raise InputError(f"{place} is neither a pair of an image and a label, nor a dictionary.")
        group = "" if group is None else str(_scalar(group, place)).strip()
        return _pixels(image, place), _scalar(label, place), group


def _pieces(returned: Any, name: str, settings: DataSettings) -> Iterator[_Piece]:
    """Yield the Datasets that the function `name` has `returned`, each with its split and its site."""
    by_split = returned if isinstance(returned, Mapping) else {SPLITS[TRAIN]: returned}
    for key, value in by_split.items():
        if key not in SPLIT_KEYS:
            raise InputError(
                f"{name} returns a dictionary of splits. {describe_unknown('split', key, SPLITS)}"
            )
        # A list of pairs is a Dataset itself, and so is a list of dictionaries.
        is_by_site = isinstance(value, list | tuple) and value and not _is_item(value[0])
        for site, dataset in enumerate(value, 1) if is_by_site else [(None, value)]:
            if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
                raise InputError(
                    f"{name} returns {type(dataset).__name__}. It must return a Dataset with a length, a "
                    "list with one for each site, or a dictionary of either by split."
                )
            yield _Piece(dataset, SPLIT_KEYS[key], site, settings)


def _is_item(value: Any) -> bool:
    return isinstance(value, tuple | Mapping)


def _sites(pieces: list[_Piece], name: str, with_sites: bool) -> NameColumn | None:
    """Return each image's site, or None if the `pieces` name none. A central test set counts as the first."""
    count = max(piece.site or 0 for piece in pieces)
    if not count:
        return None
    if not with_sites or count > MAX_SITES:
        remedy = f"Return at most {MAX_SITES:,}." if with_sites else "Add --set sites.split=column."
        raise InputError(f"{name} returns a Dataset for each of {count:,} sites. {remedy}")
    if any(piece.site is None and piece.split != TEST for piece in pieces):
        raise InputError(f"{name} returns some splits by site. Only 'test' may then be one Dataset for all.")
    codes = np.repeat([(piece.site or 1) - 1 for piece in pieces], [len(piece.dataset) for piece in pieces])
    return NameColumn(tuple(f"site-{number}" for number in range(1, count + 1)), codes)


def _classes(labels: list[Any], given_names: Any, name: str) -> NameColumn:
    """Return the classes of `labels`, which are names, or numbers that `given_names` may have names for."""
    if all(isinstance(label, str) for label in labels):
        names = in_natural_order(set(labels))
        positions = {class_name: position for position, class_name in enumerate(names)}
        if len(names) <= MAX_CLASSES:
            return NameColumn(tuple(names), np.array([positions[label] for label in labels], np.int64))
    elif all(isinstance(label, Integral) and 0 <= int(label) < MAX_CLASSES for label in labels):
        codes = np.array(labels, np.int64)
        names = [str(each) for each in given_names] if isinstance(given_names, list | tuple) else []
        if not codes.max() < len(names) == len(set(names)):
            names = [str(number) for number in range(codes.max() + 1)]
        return NameColumn(tuple(names), codes)
    raise InputError(
        f"The labels of {name} must all be whole numbers from 0 to {MAX_CLASSES - 1}, or all be names of up "
        f"to {MAX_CLASSES:,} classes. Leave out any unlabelled images."
    )


def _scalar(value: Any, place: str) -> Any:
    """Return a label or a group, which may be an array or a tensor with one element, as a plain value."""
    array = np.asarray(value)
    if array.size != 1:
        raise InputError(f"{place} has a label or a group of {array.size} values. Give each image one.")
    return array.item()


def _pixels(image: Any, place: str) -> NDArray[np.uint8]:
    """Return a Pillow image, an array or a tensor as grey or RGB pixels, with any channels last."""
    if isinstance(image, Image.Image) and not image.mode.startswith(("I", "F")):  # Pillow would clip those
        return np.asarray(image.convert("RGB"))
    array = np.asarray(image)
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] not in (1, 3):
        array = np.moveaxis(array, 0, 2)
    if array.shape[2:] == (1,):
        array = array[:, :, 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (3,)) or not array.size:
        raise InputError(f"{place} has the shape {array.shape}, which is no grey or RGB image.")
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind != "f" or not 0 <= array.min() <= array.max() <= 1:
        raise InputError(
            f"{place} is neither uint8 nor floating-point from 0 to 1. Drop any Normalize from the Dataset, "
            "since model.mean and model.std do that."
        )
    return np.asarray(np.rint(255 * array), np.uint8)
