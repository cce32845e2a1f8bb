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
from iff_fcu_app.core.model_spec import ModelSpec

INPUT, OUTPUTS = "images", ("probabilities", "logits")
OPSET = 18


class _Normalising(nn.Module):
    """A `model` that takes RGB values from 0 to 1, and gives its probabilities and its logits."""

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        self.model = model
        self.mean = nn.Buffer(torch.tensor(spec.mean).view(1, -1, 1, 1))
        self.std = nn.Buffer(torch.tensor(spec.std).view(1, -1, 1, 1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model((images - self.mean) / self.std)
        return logits.softmax(1), logits


def as_onnx(model: nn.Module, spec: ModelSpec, metadata: Mapping[str, str]) -> bytes:
    """Return the content of an ONNX file with `model` and its `metadata`, for batches of any size.

    Raises:
        JobError: The model has an operation that ONNX lacks, or is too large for one file.
    """
    import onnx

    file = io.BytesIO()
    try:
        # PyTorch's newer exporter would need a third package.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                _Normalising(model, spec).eval(),
                (torch.zeros(2, 3, spec.image_size, spec.image_size),),
                file,  # type: ignore[arg-type]
                input_names=[INPUT],
                output_names=list(OUTPUTS),
                dynamic_axes={name: {0: "batch"} for name in (INPUT, *OUTPUTS)},
                opset_version=OPSET,
                dynamo=False,
            )
        graph = onnx.load_from_string(file.getvalue())
        onnx.helper.set_model_props(graph, dict(metadata))
        onnx.checker.check_model(graph)
    except Exception as error:  # a user's model can raise anything
        raise _failure("written in ONNX", error) from error
    return bytes(graph.SerializeToString())


def run_onnx(content: bytes, batches: list[Pixels]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the probabilities and the logits that the ONNX file with this `content` gives for `batches`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a fault is raised anyway
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        outputs = [
            session.run(None, {INPUT: each.transpose(0, 3, 1, 2) / np.float32(255)}) for each in batches
        ]
    except Exception as error:  # its errors share no base class
        raise _failure("run in onnxruntime", error) from error
    probabilities, logits = (np.concatenate(each) for each in zip(*outputs, strict=True))
    return probabilities, logits


def _failure(action: str, error: Exception) -> JobError:
    return JobError(
        f"The model cannot be {action}, so nothing was exported. Use model.safetensors with PyTorch instead. "
        f"The cause: {' '.join(str(error).split())[:400]}"
    )
