"""Writes a model in ONNX, with its normalisation built in, and runs such a file in onnxruntime."""

import io
import warnings
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from iff_fcu_app.core.arrays import Pixels
from iff_fcu_app.core.errors import JobError
from iff_fcu_app.ml.tasks.objective import Objective

INPUT = "images"
OPSET = 18


class _Normalising(nn.Module):
    """A `model` that takes values from 0 to 1, and gives what its objective has for an export."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self._objective = model, objective
        by_channel = (1, -1, *[1] * len(objective.spec.sides))
        self.mean = nn.Buffer(torch.tensor(objective.spec.mean).view(by_channel))
        self.std = nn.Buffer(torch.tensor(objective.spec.std).view(by_channel))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._objective.exported(self.model((images - self.mean) / self.std)).values())


def as_onnx(model: nn.Module, objective: Objective, metadata: Mapping[str, str]) -> bytes:
    """Return an ONNX file with a `model` for this `objective` and its `metadata`, for batches of any size.

    Raises:
        JobError: The model has an operation that ONNX lacks, or is too large for one file.
    """
    import onnx

    file = io.BytesIO()
    outputs = list(objective.exported(torch.zeros(2, *objective.output_shape)))
    try:
        # PyTorch's newer exporter would need a third package.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                _Normalising(model, objective).eval(),
                (torch.zeros(2, *objective.spec.shape),),
                file,  # type: ignore[arg-type]
                input_names=[INPUT],
                output_names=outputs,
                dynamic_axes={name: {0: "batch"} for name in (INPUT, *outputs)},
                opset_version=OPSET,
                dynamo=False,
            )
        graph = onnx.load_from_string(file.getvalue())
        onnx.helper.set_model_props(graph, dict(metadata))
        onnx.checker.check_model(graph)
    except Exception as error:  # a user's model can raise anything
        raise _failure("written in ONNX", error) from error
    return bytes(graph.SerializeToString())


def run_onnx(content: bytes, batches: list[Pixels]) -> list[NDArray[np.float32]]:
    """Return the outputs that the ONNX file with this `content` gives for `batches`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a fault is raised anyway
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        outputs = [session.run(None, {INPUT: np.moveaxis(each, -1, 1) / np.float32(255)}) for each in batches]
    except Exception as error:  # its errors share no base class
        raise _failure("run in onnxruntime", error) from error
    return [np.concatenate(each) for each in zip(*outputs, strict=True)]


def _failure(action: str, error: Exception) -> JobError:
    return JobError(
        f"The model cannot be {action}, so nothing was exported. Use model.safetensors with PyTorch instead. "
        f"The cause: {' '.join(str(error).split())[:400]}"
    )
