"""Reads RSNA's intracranial haemorrhage set, which has DICOM slices and six label rows for each slice.

A slice's class comes from its row `any`. With several labels, each of the six is a class.
"""

import hashlib
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.data.cache import writing
from iff_fcu_app.data.cache_index import patients_file
from iff_fcu_app.data.dataset import Dataset, Integers, NameColumn, Progress
from iff_fcu_app.data.decoding import dicom
from iff_fcu_app.data.files import data_path, left_out, stamp
from iff_fcu_app.data.readers.annotations import unlabelled
from iff_fcu_app.data.readers.label_tables import one_row_each, read_table, refuse_rows, zero_or_one
from iff_fcu_app.data.readers.lookup import files_by_id

CLASSES = ("normal", "haemorrhage")
IMAGES = "stage_2_train"
LABELS = "stage_2_train.csv"
KINDS = ("any", "epidural", "intraparenchymal", "intraventricular", "subarachnoid", "subdural")
CHUNK = 256  # the headers that are read between two reports of progress


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """List the slices with their classes, and with their patients if `data.keep-groups` is set.

    Args:
        settings: The data's settings, whose path names the folder of the unpacked archive.
        with_sites: Is ignored, since the set names no sites.
        progress: Is told how many DICOM headers have been read for their patients.
    """
    root = data_path(settings, f"the folder that holds {IMAGES}/ and {LABELS}", IMAGES, LABELS)
    with_kinds = find_task(settings.task).annotation == "findings"
    slices = read_labels(root / LABELS, with_kinds)
    files, warnings = files_by_id(root / IMAGES, ".dcm")
    notes = left_out(sorted(files.keys() - set(slices["image"])), f"having no row in {LABELS}")
    if settings.per_class:
        slices = _balanced(slices, settings.per_class)
        for label, name in enumerate(CLASSES):
            count = (slices["label"] == label).sum()
            if count < settings.per_class:
                notes.append(
                    f"data.per-class = {settings.per_class:,}, but only {count:,} slices are {name}."
                )
    sources = [files.get(image) or root / IMAGES / f"{image}.dcm" for image in slices["image"]]
    groups, patients = _patients(root, sources, progress) if settings.keep_groups else (None, [])
    labels, findings = NameColumn(CLASSES, slices["label"].to_numpy(np.int64)), []
    if with_kinds:
        labels = unlabelled(KINDS, len(slices))
        findings = [tuple(compress(KINDS, marks)) for marks in slices[list(KINDS)].to_numpy().tolist()]
    return Dataset(
        sources=sources,
        labels=labels,
        annotations=findings,
        groups=groups,
        group_names=patients,
        group_key=lambda patient: _hashed(patient.encode()),
        lines=slices.index.to_numpy(),
        notes=tuple(notes),
        warnings=warnings,
    )


def read_labels(path: Path, with_kinds: bool = False) -> pd.DataFrame:
    """Return each slice's `any` row in the table at `path`, as `image` and `label`, sorted by image.

    `with_kinds` adds a column for each of the `KINDS`, all of which a slice must then have.
    """
    rows = read_table(path, {"id": "ID", "label": "Label"}, remedy="Use the official file.")
    rows["label"] = zero_or_one(rows["label"])
    refuse_rows(rows[rows["label"].isna()], path, "have a label other than 0 or 1")
    rows = one_row_each(rows, "id", path)

    # A row's ID is the slice's name, an underscore, and the kind of haemorrhage.
    ids = rows["id"].tolist()
    kind_numbers = {kind: number for number, kind in enumerate(KINDS)}
    kind_of = np.array([kind_numbers.get(row_id.rpartition("_")[2].lower(), -1) for row_id in ids])
    refuse_rows(rows[kind_of < 0], path, f"have an ID that does not end in one of {', '.join(KINDS)}")
    slice_of, names = pd.factorize(np.array([row_id.rpartition("_")[0] for row_id in ids], dtype=object))

    labels = rows["label"].to_numpy()
    is_any = kind_of == KINDS.index("any")
    any_rows_per_slice = np.bincount(slice_of, is_any)
    refuse_rows(rows[is_any & (any_rows_per_slice[slice_of] > 1)], path, "repeat a slice's `any`")
    any_label = np.full(len(names), np.nan)
    any_label[slice_of[is_any]] = labels[is_any]
    refuse_rows(rows[np.isnan(any_label[slice_of])], path, "belong to a slice that has no `any` row")
    refuse_rows(rows[labels > any_label[slice_of]], path, "mark a haemorrhage in a slice whose `any` is 0")
    slices = pd.DataFrame({"image": names[slice_of[is_any]], "label": labels[is_any]}, rows.index[is_any])
    if with_kinds:
        marks = np.full((len(names), len(KINDS)), np.nan)
        marks[slice_of, kind_of] = labels
        refuse_rows(
            rows[is_any & np.isnan(marks[slice_of]).any(axis=1)], path, "are of a slice with under six rows"
        )
        slices[list(KINDS)] = marks[slice_of[is_any]]
    return slices.sort_values("image")


def _balanced(slices: pd.DataFrame, most: int) -> pd.DataFrame:
    """Return up to `most` slices of each class. A hash of the ID chooses, so every run gets the same ones."""
    ranks = [hashlib.sha256(image.encode()).digest() for image in slices["image"]]
    shuffled = slices.iloc[sorted(range(len(slices)), key=ranks.__getitem__)]
    return shuffled.groupby("label").head(most).sort_values("image")


def _patients(root: Path, files: list[Path], progress: Progress) -> tuple[Integers, list[str]]:
    """Return the number of each file's patient, and the patients' hashed IDs by number.

    Only the DICOM headers name the patients, and reading all of them takes minutes. So the hashed IDs are
    kept in a journal in the cache.
    """
    journal = patients_file(root)
    keys = [_hashed(stamp(file)) for file in files]
    with writing(), journal.open("a+", encoding="ascii", errors="replace") as file:
        file.seek(0)
        # A line holds a file's key, a space and the hashed ID. One that an interruption has cut is shorter.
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
