"""Turns a preset's images into a table of files, after a benchmark has changed them."""

import csv
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import compress
from pathlib import Path

import nibabel
import numpy as np
import tomli_w
from PIL import Image

from benchmarks.in_process import prepared_sites
from iff_fcu_app.core.config_io import load_settings


@dataclass
class Images:
    """The columns of a table, with one entry for each image. `label` holds the task's targets."""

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
            chunks.append([split.images, split.targets, *(np.array(column, object) for column in texts)])
    return Images(*map(np.concatenate, zip(*chunks, strict=True))), prepared.classes


def write_study(
    folder: Path, images: Images, classes: Sequence[str], conf: str, overrides: Sequence[str], splits: bool
) -> Path:
    """Write `images` as a table, and return a settings file like `conf` that reads it.

    Without `splits`, the table leaves it to iff-fcu to draw them.
    """
    table = load_settings(conf, overrides).table()
    data = {key: table["data"][key] for key in ("task", "image-size", "volume-size") if key in table["data"]}
    task, ending = data["task"], "nii" if data.get("volume-size") else "png"
    rows = [["path", "mask" if task == "segmentation" else "label", "site", "group", "split"]]
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for row, (pixels, target) in enumerate(zip(images.pixels, images.label, strict=True)):
        path = _save(folder, f"images/{row:07}.{ending}", pixels)
        if task == "segmentation":
            cell = _save(folder, f"images/{row:07}-mask.{ending}", target)
        elif task == "multilabel":
            cell = "|".join(compress(classes, target)) or "No Finding"
        else:
            cell = "" if task == "detection" else classes[target]
        rows.append([path, cell, images.site[row], images.group[row], images.split[row]])
    rows = [row if splits else row[:-1] for row in rows]

    if task == "detection":
        data |= {"format": "coco", "path": "labels.json"}
        (folder / "labels.json").write_text(json.dumps(_as_coco(rows, images, classes)), encoding="utf-8")
    else:
        data |= {"format": "table", "path": "labels.csv"}
        with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    if ending == "nii":
        data["value-range"] = [0, 255]
    table["data"] = data | {"classes": list(classes)}
    table["sites"] = {"split": "column", "seed": table["sites"]["seed"]}
    study = folder / "study.toml"
    study.write_text(tomli_w.dumps(table), encoding="utf-8")
    return study


def _save(folder: Path, path: str, values: np.ndarray) -> str:
    if (folder / path).exists():  # writing it again would empty the cache of a run that resumes
        return path
    if path.endswith(".nii"):
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / path)
    else:
        Image.fromarray(values).save(folder / path)
    return path


def _as_coco(rows: list[list[str]], images: Images, classes: Sequence[str]) -> dict[str, list[dict]]:
    entries, boxes, size = [], [], images.pixels.shape[1]
    for number, (row, target) in enumerate(zip(rows[1:], images.label, strict=True)):
        entries.append({"id": number, "file_name": row[0], **dict(zip(rows[0][2:], row[2:], strict=True))})
        for left, top, right, bottom, label in target[target[:, 4] >= 0].tolist():
            box = [size * share for share in (left, top, right - left, bottom - top)]
            boxes.append({"image_id": number, "category_id": int(label), "bbox": box})
    categories = [{"id": number, "name": name} for number, name in enumerate(classes)]
    return {"images": entries, "annotations": boxes, "categories": categories}
