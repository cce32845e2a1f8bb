"""The decoder that training and prediction share, so that both see the same pixels."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.core.tasks.detection import Box
from iff_fcu_app.core.tasks.lookup import TASKS, find_task
from iff_fcu_app.data.dataset import Annotation, Boxes, Sample
from iff_fcu_app.data.decoding import images, masks
from iff_fcu_app.data.decoding.pixels import Decoded, Unreadable

# The images that a thread gets at a time. A single small one would cost more to hand over than to decode.
TASK_SIZE = 16


class Decoder:
    """Turns images or volumes into the model's pixels, and their annotations into targets.

    Args:
        data: The settings that give the size, the rules for grey levels, and the task.
        classes: The run's classes. Without them, annotations cannot be decoded.

    Attributes:
        shape: The shape of one image's pixels.
        blank: An array like one target, or None if the images have no annotations.
        recipe: All that decides the pixels and the targets, beside the files.
    """

    def __init__(self, data: DataSettings, classes: Sequence[str] = ()) -> None:
        self._data, self._rules = data, data.dicom
        self.shape = data.shape
        self.blank: NDArray[Any] | None = None
        self.recipe: list[object] = [self.shape, data.spacing, self._rules]
        if classes and (task := find_task(data.task, classes)).annotation != "class":
            self._task, self.blank = task, task.blank(self.shape[:-1])
            self.recipe += [
                task.annotation,
                tuple(classes),
                data.mask_values,
                data.task in TASKS or registry.digest_of(data.task),
            ]

    def decode_all(self, samples: Sequence[Sample]) -> Iterator[list[Decoded | str]]:
        """Decode `samples` on all cores, and yield the results in order, a few at a time.

        Yields:
            Lists with one result for each sample: the decoded image, or a text that says why it is
            unreadable.
        """
        size = 1 if self._data.volume_size else TASK_SIZE

        def task(start: int) -> list[Decoded | str]:
            results: list[Decoded | str] = []
            for sample in samples[start : start + size]:
                try:
                    results.append(self.decode(sample))
                except Unreadable as fault:
                    results.append(str(fault))
            return results

        # Threads suffice, since the codecs and NumPy release the interpreter lock.
        threads = joblib.cpu_count()
        starts = range(0, len(samples), size)
        window = 8 * threads  # the tasks that are handed out at a time, which bounds the images in memory
        with ThreadPoolExecutor(threads) as pool:
            for first in range(0, len(starts), window):
                # The libraries warn of odd metadata, and a warning can quote it.
                with warnings.catch_warnings(action="ignore"):
                    yield from pool.map(task, starts[first : first + window])

    def decode(self, sample: Sample) -> Decoded:
        """Return one decoded `sample`, or raise Unreadable."""
        if self._data.volume_size:
            from iff_fcu_app.data.decoding import volumes  # only volumes need nibabel

            image = volumes.decode(sample.source, self._data)
        else:
            image = images.decode(sample.source, self._data.image_size, self._rules)
        if sample.annotation is None:
            return image
        target = self._target(sample.annotation, image.frame)
        # A file is still known by the first half, whatever its annotation.
        of_both = hashlib.sha256(image.content + target.tobytes()).digest()
        return replace(image, target=target, content=image.content[:16] + of_both[:16])

    def _target(self, annotation: Annotation, frame: Any) -> NDArray[Any]:
        """Return the target for the `annotation` of an image with this `frame`."""
        assert self.blank is not None
        given: object = annotation
        if isinstance(annotation, Path):
            try:
                given = masks.decode(annotation, frame, self._data, len(self._task.classes))
            except Unreadable as fault:
                raise Unreadable(f"its mask {annotation}: {fault}") from None
        elif isinstance(annotation, Boxes):
            given = _within(annotation, *frame)
        try:
            target = np.asarray(self._task.encode(given), self.blank.dtype)
        except ValueError as error:
            raise Unreadable(str(error)) from None
        if target.shape != self.blank.shape:
            raise Unreadable(
                f"its target has the shape {target.shape}, and the task's blank {self.blank.shape}"
            )
        return target


def _within(annotation: Boxes, width: int, height: int) -> list[Box]:
    """Return the boxes of `annotation` as shares of the `width` and `height`, cut off at the edges."""
    if annotation.size not in (None, (width, height)):
        raise Unreadable(
            "it has {} by {} pixels, but its boxes were drawn on {} by {}; restore its size and its "
            "rotation, or correct the annotation".format(width, height, *annotation.size or ())
        )
    boxes = []
    for name, *edges in annotation.boxes:
        left, top, right, bottom = np.clip(np.divide(edges, [width, height] * 2), 0, 1).tolist()
        if right <= left or bottom <= top:
            raise Unreadable(
                f"a box of {name} lies outside its {width} by {height} pixels; correct the annotation"
            )
        boxes.append((name, left, top, right, bottom))
    return boxes
