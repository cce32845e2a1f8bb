"""Exports the current model in ONNX, checks the file against `predict`, and keeps the record of exports."""

import hashlib
import json
import sys
from contextlib import redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from iff_fcu_app.core import events
from iff_fcu_app.core.arrays import Pixels
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.store.export_record import ExportRecord
from iff_fcu_app.core.store.files import file_digest, now, read_record, write_bytes
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.inference import predictor
from iff_fcu_app.report.evaluation import Evaluation
from iff_fcu_app.report.model_card import model_card
from iff_fcu_app.report.summarising import summarise
from iff_fcu_app.report.summary import Summary

TOLERANCE = 1e-3  # of a probability, and of a logit as a share of its size
MAX_RECIPIENT = 1000


def check_export(recipient: str) -> None:
    """Raise an InputError unless a model can be exported for this `recipient`."""
    if len(recipient) > MAX_RECIPIENT or not recipient.isprintable():
        raise InputError(f"--to takes one line of up to {MAX_RECIPIENT:,} characters. Shorten it.")
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError(
            "An export needs the packages onnx and onnxruntime. Run `pip install 'iff-fcu[onnx]'`."
        )


def export(run: RunFolder, settings: Settings, path: Path, recipient: str) -> ExportRecord:
    """Write the current model of `run` to `path`, with its card. The caller must hold the run's lock.

    Raises:
        JobError: The model cannot be written in ONNX, or the file does not answer as `predict` does.
    """
    run.check_current_model()
    summary = summarise(run)
    links = run.chain.links()
    model = str(links[-1].model_after)
    version = list(dict.fromkeys(link.model_after for link in links if link.model_after)).index(model) + 1
    content, difference = _checked_onnx(run, settings, {"version": str(version), "model": model})
    record = ExportRecord(
        number=len(run.exports()) + 1,
        time=now(),
        path=path,
        card=path.with_name(f"{path.stem}-card.md"),
        recipient=recipient,
        version=version,
        model=model,
        sha256=hashlib.sha256(content).hexdigest(),
        difference=difference,
        requests={each.number: each.basis for each in summary.requests if each.state == "served"},
    )
    if any(each.state in ("open", "held", "withheld") for each in summary.requests[-1:]) or summary.filed:
        events.note("Warning: a request is waiting, so this export may soon have to be recalled.")
    card = model_card(record, run.spec(), summary, _evaluation_of(run, model, summary), settings)
    # In this order, a bad path leaves no record, and no model lies anywhere without one.
    write_bytes(record.card, card.encode(errors="replace"))
    run.save_export(record)
    write_bytes(path, content)
    return record


def recall(run: RunFolder, number: int) -> None:
    """Record that all copies of an export are deleted. The caller must hold the run's lock.

    Raises:
        InputError: The run has no export with this `number`, or its file is still where it was written.
    """
    exports = run.exports()
    if not 1 <= number <= len(exports):
        known = f"Its exports have the numbers 1 to {len(exports)}" if exports else "It has none"
        raise InputError(f"{run.path} has no export {number}. {known}.")
    record = exports[number - 1]
    if record.path.is_file() and file_digest(record.path) == record.sha256:
        raise InputError(f"{record.path} is still that model. Delete it and all its copies first.")
    if not record.recalled:
        run.save_export(record.model_copy(update={"recalled": now()}))


def _checked_onnx(run: RunFolder, settings: Settings, metadata: dict[str, str]) -> tuple[bytes, float]:
    """Return the current model in ONNX, and how far its probabilities are from those of `predict`."""
    import torch

    from iff_fcu_app.ml.models import build_model, objective_of
    from iff_fcu_app.ml.onnx_model import as_onnx, run_onnx

    spec, weights = run.spec(), run.current_model()
    images = _test_patterns(settings.data.shape)
    outputs, _ = predictor(spec, weights, settings.changed("compute", device="cpu"))(images)
    objective = objective_of(spec)
    expected = [each.numpy() for each in objective.exported(torch.from_numpy(outputs)).values()]
    with redirect_stdout(sys.stderr):  # a user's model may print
        content = as_onnx(
            build_model(spec, weights), objective, metadata | {"classes": json.dumps(spec.classes)}
        )
    # Neither batch has the size with which the model was traced.
    found = run_onnx(content, [images[:1], images[1:]])
    if [each.shape for each in found] == [each.shape for each in expected]:
        difference = float(np.abs(found[0] - expected[0]).max())
        # A sure model has the same probabilities whatever its logits are.
        size = np.maximum(np.abs(outputs), np.abs(outputs.max(axis=1, keepdims=True))).clip(1)
        if difference <= TOLERANCE and (np.abs(found[-1] - outputs) <= TOLERANCE * size).all():
            return content, difference
    raise JobError(
        "In onnxruntime, the model does not answer as `predict` does, so nothing was exported. Its code may "
        "branch on its input, or draw at random. Use model.safetensors with PyTorch instead."
    )


def _test_patterns(shape: tuple[int, ...]) -> Pixels:
    """Return smooth and rough random images of this `shape`. The server has no patient's image."""
    from scipy.ndimage import zoom

    random = np.random.default_rng(0)
    *sides, channels = shape
    patterns = []
    for side in (1, 2, 4, 8, 16, min(sides)) * (2 if len(sides) == 2 else 1):
        cells = random.integers(0, 256, (*[side] * len(sides), channels), np.uint8)
        patterns.append(zoom(cells, np.divide(shape, cells.shape), order=1, mode="nearest"))
    return np.array(patterns)


def _evaluation_of(run: RunFolder, model: str, summary: Summary) -> Evaluation | None:
    """Return the stored evaluation in `run`, if it is of this `model`, on the test images in `summary`."""
    test_images = {site.name: site.test for site in summary.sites if site.test and not site.removed}
    with suppress(InputError):
        evaluation = read_record(run.evaluation, Evaluation)
        if (
            evaluation.model == model
            and {name: each.images for name, each in evaluation.sites.items()} == test_images
        ):
            return evaluation
    return None
