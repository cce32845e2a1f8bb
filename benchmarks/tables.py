"""Turns a preset's images into a table of PNG files, after a benchmark has changed them."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import tomli_w
from PIL import Image

from benchmarks.in_process import prepared_sites
from iff_fcu_app.core.config_io import load_settings


@dataclass
class Images:
    """The columns of a table, with one entry for each image."""

    pixels: np.ndarray
    label: np.ndarray
    site: np.ndarray
    group: np.ndarray
    split: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Images":
        return Images(*(getattr(self, column.name)[rows] for column in fields(self)))


def read_preset(conf: str, overrides: Sequence[str]) -> tuple[Images, tuple[str, ...]]:
    """Return the images as `conf` assigns them to sites and splits, and the names of the classes."""
    prepared = prepared_sites(load_settings(conf, [*overrides, "sites.public-share=0"]))
    chunks = []
    for site in prepared.names:
        for name, split in prepared.open(site).splits.items():
            texts = [[site] * len(split), [f"g{number}" for number in split.groups], [name] * len(split)]
            chunks.append([split.images, split.labels, *(np.array(column, object) for column in texts)])
    return Images(*map(np.concatenate, zip(*chunks, strict=True))), prepared.classes


def write_study(
    folder: Path, images: Images, classes: Sequence[str], conf: str, overrides: Sequence[str], splits: bool
) -> Path:
    """Write `images` as a table, and return a settings file like `conf` that reads it.

    Without `splits`, the table leaves it to iff-fcu to draw them.
    """
    rows = [["path", "label", "site", "group", "split"]]
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for row, pixels in enumerate(images.pixels):
        path = f"images/{row:07}.png"
        if not (folder / path).exists():  # writing it again would empty the cache of a run that resumes
            Image.fromarray(pixels).save(folder / path)
        rows.append(
            [path, classes[images.label[row]], images.site[row], images.group[row], images.split[row]]
        )
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(row if splits else row[:-1] for row in rows)

    table = load_settings(conf, overrides).table()
    size = table["data"]["image-size"]
    table["data"] = {"format": "table", "path": "labels.csv", "classes": list(classes), "image-size": size}
    table["sites"] = {"split": "column", "seed": table["sites"]["seed"]}
    study = folder / "study.toml"
    study.write_text(tomli_w.dumps(table), encoding="utf-8")
    return study
