"""Gives a run's current model's answers for image files: classes, findings, masks or boxes."""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import typed_path
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.events import Event, Show
from iff_fcu_app.core.store.files import write_bytes, writing
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.tasks.detection import LABEL, PADDING
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.core.tasks.task import Task
from iff_fcu_app.data.dataset import Sample
from iff_fcu_app.data.decoding import images, masks
from iff_fcu_app.data.decoding.pixels import Decoded
from iff_fcu_app.data.files import formats, left_out, walk, without_image_suffix
from iff_fcu_app.jobs.inference import run_on_files
from iff_fcu_app.report import box_files, overlays
from iff_fcu_app.report.box_files import Box

COCO_FILE = "predictions.json"
SURE = 0.5  # the least confidence of a box that is drawn, or written as Pascal VOC


class Prediction(BaseModel, frozen=True):
    """The current model's answer for one image.

    Attributes:
        path: The image's file.
        prediction: The most probable class or, outside classification, the classes found, joined by "|".
        probabilities: Each class's probability, from 0 to 1. For masks and boxes, it is the image's highest.
        mask: In segmentation, the file of the predicted mask.
        boxes: In detection, the objects found, from the surest down.
    """

    path: Path
    prediction: str
    probabilities: dict[str, float]
    mask: Path | None = None
    boxes: list[Box] | None = None


def find_images(paths: Iterable[str | Path], volumes: bool, show: Show) -> list[Path]:
    """Return the files among `paths` in their order, with each folder replaced by its images or `volumes`.

    A folder's images are sorted, and may lie at any depth. Notes about its other files go to `show`.

    Raises:
        InputError: A path is neither a file nor a folder, or a folder holds no image.
    """
    files = []
    for path in map(typed_path, paths):
        if path.is_dir():
            found, others = walk(path, volumes)
            if not found:
                raise InputError(
                    f"{path} holds no {formats(volumes)} file. Name images, or a folder that has some."
                )
            for note in left_out(others, f"not being {formats(volumes)} files"):
                show(Event(kind="note", text=note))
            files += found
        elif path.is_file():
            files.append(path)
        else:
            raise InputError(
                f"{path} is neither a file nor a folder. Name images, or a folder that has some."
            )
    return files


def predict(
    run: RunFolder, settings: Settings, files: list[Path], out: Path | None, draw: bool, show: Show
) -> list[Prediction]:
    """Return the current model's prediction for each file.

    Args:
        run: The run folder.
        settings: The settings that give the device, the batch size and the folder of a custom model.
        files: The image files.
        out: The folder for the files of masks or boxes.
        draw: Whether that folder also gets each image with its mask or its boxes drawn on it.
        show: Is called with each step of progress.

    Raises:
        InputError: The run has no model yet, `out` does not suit the task, or some files are unreadable.
    """
    run.check_has_model()
    spec, weights = run.spec(), run.current_model()
    run.check_current_model()
    task = find_task(settings.data.task, spec.classes)
    _check_out(task, run, out, draw)

    predictions: list[Prediction] = []
    with _draft_of(out) as draft:
        writer = _Writer(task, settings, files, out, draft, draw)
        for decoded, outputs in run_on_files(
            spec, {"model": weights}, settings, list(map(Sample, files)), show
        ):
            for image, predicted in zip(decoded, outputs["model"][1], strict=True):
                predictions.append(writer.add(files[len(predictions)], image, predicted))
        writer.finish()
    return predictions


def _check_out(task: Task, run: RunFolder, out: Path | None, draw: bool) -> None:
    if task.annotation not in ("mask", "boxes") and (out or draw):
        raise InputError(
            "--out and --overlays are for masks and boxes, and this model gives neither. Drop them."
        )
    if not out and (draw or task.annotation == "mask"):
        raise InputError(f"Name a folder for the {'overlays' if draw else 'masks'} with --out.")
    if out and out.resolve().is_relative_to(run.path.resolve()):
        raise InputError("Nothing of a patient's image may lie in the run folder. Name another with --out.")


@contextmanager
def _draft_of(out: Path | None) -> Iterator[Path | None]:
    """Yield a folder whose files move into `out` after the block, so that a failure leaves none behind."""
    if not out:
        yield None
        return
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=out) as draft:
            yield Path(draft)
            for file in filter(Path.is_file, list(Path(draft).rglob("*"))):
                target = out / file.relative_to(draft)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, target)


class _Writer:
    """Turns what a model has predicted into `Prediction`s, and into files at the images' own size.

    Args:
        task: The run's task.
        settings: The run's settings.
        files: All the images. Their files keep the folders that tell them apart.
        out: The folder in which the files will lie, if any are wanted.
        draft: The folder in which they are written.
        draw: Whether to write overlays.
    """

    def __init__(
        self,
        task: Task,
        settings: Settings,
        files: list[Path],
        out: Path | None,
        draft: Path | None,
        draw: bool,
    ) -> None:
        self._task, self._data, self._out, self._draft, self._draw = task, settings.data, out, draft, draw
        self._top = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])  # noqa: PTH100, PTH120
        self._for_coco: list[tuple[str, tuple[int, int], list[Box]]] = []
        self._ending = ".xml" if settings.data.format == "voc" else ""
        if task.annotation == "mask":
            self._ending = "_mask.nii.gz" if settings.data.volume_size else "_mask.png"
        if out:
            endings = [*filter(None, [self._ending]), *["_overlay.png"] * draw]
            names = [self._name(file, ending) for file in dict.fromkeys(files) for ending in endings]
            if shared := [name for name, count in Counter(names).items() if count > 1]:
                raise InputError(
                    f"Two images would both get the file {shared[0]}. Predict them apart, or rename one."
                )
            if taken := [
                name for name in [*names, *[COCO_FILE] * (not self._ending)] if (out / name).exists()
            ]:
                raise InputError(f"{out} has {abridged(taken, 3)} already. Name another folder with --out.")

    def add(self, file: Path, image: Decoded, predicted: NDArray[Any]) -> Prediction:
        """Return the prediction for one `file`, given its decoded `image`, and write its files."""
        words, chances = self._task.describe(predicted)
        probabilities = dict(zip(self._task.classes, chances.tolist(), strict=True))
        prediction = Prediction(path=file, prediction=words, probabilities=probabilities)
        if self._task.annotation == "mask":
            return prediction.model_copy(update={"mask": self._add_mask(file, image, predicted)})
        if self._task.annotation == "boxes":
            return prediction.model_copy(update={"boxes": self._add_boxes(file, image, predicted)})
        return prediction

    def finish(self) -> None:
        """Write the one file that holds all boxes, if that is the run's format."""
        if self._draft and self._for_coco:
            write_bytes(self._draft / COCO_FILE, box_files.as_coco(self._for_coco, self._task.classes))

    def _add_mask(self, file: Path, image: Decoded, predicted: NDArray[Any]) -> Path:
        assert self._out
        if self._data.volume_size:
            self._write(file, self._ending, image.frame.as_nifti(predicted, self._data))
            picture, mask = overlays.slice_of(image.pixels, predicted.argmax(0))
        else:
            self._write(file, self._ending, masks.as_png(predicted, image.frame, self._data))
        if self._draw:
            if not self._data.volume_size:
                picture = images.load(file, self._data.dicom)[1]
                mask = masks.at_full_size(predicted, image.frame, range(1, len(predicted)))
            self._write(file, "_overlay.png", overlays.as_png(overlays.with_mask(picture, mask)))
        return self._out / self._name(file, self._ending)

    def _add_boxes(self, file: Path, image: Decoded, predicted: NDArray[Any]) -> list[Box]:
        rows = predicted[predicted[:, LABEL] != PADDING]
        boxes = [
            Box(
                label=self._task.classes[int(label)],
                confidence=confidence,
                left=left,
                top=top,
                right=right,
                bottom=bottom,
            )
            for left, top, right, bottom, label, confidence in (rows * [*image.frame * 2, 1, 1]).tolist()
        ]
        if self._ending:
            sure = [box for box in boxes if box.confidence >= SURE]
            self._write(file, self._ending, box_files.as_voc(file.name, image.frame, sure))
        else:
            self._for_coco.append((self._name(file, file.suffix), image.frame, boxes))
        if self._draw:
            picture = images.load(file, self._data.dicom)[1]
            drawn = overlays.with_boxes(picture, rows[rows[:, -1] >= SURE], self._task.classes)
            self._write(file, "_overlay.png", overlays.as_png(drawn))
        return boxes

    def _name(self, file: Path, ending: str) -> str:
        relative = os.path.relpath(file, self._top)
        return (relative if file.is_dir() else without_image_suffix(relative)) + ending

    def _write(self, file: Path, ending: str, content: bytes) -> None:
        if self._draft:
            write_bytes(self._draft / self._name(file, ending), content)
