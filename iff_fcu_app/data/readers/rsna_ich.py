"""RSNA's intracranial haemorrhage set: DICOM slices, and six label rows for each. The task is `any`."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.data.cache import writing
from iff_fcu_app.data.cache_index import patients_file
from iff_fcu_app.data.dataset import Dataset, Integers, NameColumn, Progress
from iff_fcu_app.data.decoding import dicom
from iff_fcu_app.data.files import data_path, is_image_file, left_out, stamp, visible
from iff_fcu_app.data.readers.label_tables import one_row_each, read_table, refuse_rows, zero_or_one

CLASSES = ("normal", "haemorrhage")
IMAGES, LABELS = "stage_2_train", "stage_2_train.csv"
KINDS = ("any", "epidural", "intraparenchymal", "intraventricular", "subarachnoid", "subdural")
CHUNK = 256


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    root = data_path(settings, f"the folder that holds {IMAGES}/ and {LABELS}", IMAGES, LABELS)
    slices = read_labels(root / LABELS)
    files = {file.stem: file for file in visible(root / IMAGES) if is_image_file(file)}
    notes = left_out(sorted(files.keys() - set(slices["image"])), f"having no row in {LABELS}")
    if settings.per_class:
        slices = _balanced(slices, settings.per_class)
        for label, name in enumerate(CLASSES):
            if (count := (slices["label"] == label).sum()) < settings.per_class:
                notes.append(
                    f"data.per-class = {settings.per_class:,}, but only {count:,} slices are {name}."
                )
    sources = [files.get(image) or root / IMAGES / f"{image}.dcm" for image in slices["image"]]
    groups, patients = _patients(root, sources, progress) if settings.keep_groups else (None, [])
    return Dataset(
        sources=sources,
        labels=NameColumn(CLASSES, slices["label"].to_numpy(np.int64)),
        groups=groups,
        group_names=patients,
        group_key=lambda patient: _hashed(patient.encode()),
        lines=slices.index.to_numpy(),
        notes=tuple(notes),
    )


def read_labels(path: Path) -> pd.DataFrame:
    """The `any` row of each slice, as `image` and `label`, sorted by image."""
    rows = read_table(path, {"id": "ID", "label": "Label"}, remedy="Use the official file.")
    rows["label"] = zero_or_one(rows["label"])
    refuse_rows(rows[rows["label"].isna()], path, "have a label other than 0 or 1")
    rows = one_row_each(rows, "id", path)

    ids = rows["id"].tolist()
    kinds = {kind: number for number, kind in enumerate(KINDS)}
    kind = np.array([kinds.get(name.rpartition("_")[2].lower(), -1) for name in ids])
    refuse_rows(rows[kind < 0], path, f"have an ID that does not end in one of {', '.join(KINDS)}")
    image, names = pd.factorize(np.array([name.rpartition("_")[0] for name in ids], dtype=object))
    label, is_any = rows["label"].to_numpy(), kind == 0
    refuse_rows(rows[is_any & (np.bincount(image, is_any)[image] > 1)], path, "repeat a slice's `any`")
    any_label = np.full(len(names), np.nan)
    any_label[image[is_any]] = label[is_any]
    refuse_rows(rows[np.isnan(any_label[image])], path, "belong to a slice that has no `any` row")
    refuse_rows(rows[label > any_label[image]], path, "mark a haemorrhage in a slice whose `any` is 0")
    slices = pd.DataFrame({"image": names[image[is_any]], "label": label[is_any]}, rows.index[is_any])
    return slices.sort_values("image")


def _balanced(slices: pd.DataFrame, most: int) -> pd.DataFrame:
    """Up to `most` of each class. Chosen by a hash of the ID, so that every run gets the same."""
    ranks = [hashlib.sha256(image.encode()).digest() for image in slices["image"]]
    shuffled = slices.iloc[sorted(range(len(slices)), key=ranks.__getitem__)]
    return shuffled.groupby("label").head(most).sort_values("image")


def _patients(root: Path, files: list[Path], progress: Progress) -> tuple[Integers, list[str]]:
    """Only the headers name the patients, and all of them take minutes to read, so hashes are kept."""
    journal = patients_file(root)
    keys = [_hashed(stamp(file)) for file in files]
    with writing(), journal.open("a+", encoding="ascii", errors="replace") as file:
        file.seek(0)
        # A line that an interruption has cut is shorter.
        known = {line[:32]: line[33:65] for line in file if len(line) == 66}
        waiting = [(key, path) for key, path in zip(keys, files, strict=True) if key not in known]
        for start in range(0, len(waiting), CHUNK):
            for key, path in waiting[start : start + CHUNK]:
                if patient := dicom.patient_id(path):
                    known[key] = _hashed(patient.encode())
                    file.write(f"{key} {known[key]}\n")
            progress("Reading DICOM headers", min(start + CHUNK, len(waiting)), len(waiting))
    # A slice that names no patient stands alone. If it is unreadable, decoding reports it.
    patients = np.array([known.get(key, key) for key in keys], dtype=object)
    codes, distinct = pd.factorize(patients)
    return np.asarray(codes, dtype=np.int64), distinct.tolist()


def _hashed(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
