"""Writes the table that `predict` prints."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from iff_fcu_app.jobs.prediction import Prediction
from iff_fcu_app.report.export import FORMULA_STARTS, as_cell

EDGES = ("left", "top", "right", "bottom")


def write_csv(predictions: Sequence[Prediction], file: TextIO) -> None:
    """Write `predictions` to `file`, with a row for each image or, in detection, for each box."""
    writer = csv.writer(file, lineterminator="\n")
    if predictions[0].boxes is not None:
        writer.writerow(["path", "label", "confidence", *EDGES])
        for result in predictions:
            for box in result.boxes or ():
                edges = [f"{getattr(box, edge):.1f}" for edge in EDGES]
                writer.writerow([_as_cell(result.path), as_cell(box.label), f"{box.confidence:.6f}", *edges])
            if not result.boxes:
                writer.writerow([_as_cell(result.path), *[""] * 6])
        return

    own, classes = (
        ["path", "prediction", *["mask"] * bool(predictions[0].mask)],
        list(predictions[0].probabilities),
    )
    if not set(own).isdisjoint(classes):  # no two columns may have one name
        classes = [f"class {name}" for name in classes]
    writer.writerow([*own, *map(as_cell, classes)])
    for result in predictions:
        mask = [_as_cell(result.mask)] if result.mask else []
        probabilities = [f"{probability:.6f}" for probability in result.probabilities.values()]
        writer.writerow([_as_cell(result.path), as_cell(result.prediction), *mask, *probabilities])


def _as_cell(path: Path) -> str:
    # "./" names the same file, and keeps a spreadsheet from running the name as a formula.
    return f"./{path}" if str(path).startswith(FORMULA_STARTS) else str(path)
