"""Reads weights that were trained elsewhere, without running any code from the file."""

import argparse
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.weights import Weights, diverged

MAX_FILE_BYTES = 2**33
WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")
# From DataParallel, torch.compile and Lightning.
PREFIXES = ("module.", "_orig_mod.", "model.", "net.")
# Training scripts store their options and scores beside the weights. These types only hold values.
HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *(type(np.dtype(code)) for code in ("f4", "f8", "i8")),
    *((np.float64(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
SAVE_AGAIN = "Save only the weights, with torch.save(model.state_dict(), FILE)."


def read_checkpoint(key: str, path: Path, like: Weights, classes: int = 0) -> Weights:
    """The file that the setting `key` names, with the names, shapes and dtypes of `like`.

    Given `classes`, a classifier for another number of them, such as ImageNet's, gives way to that of `like`.
    """
    tensors = _unprefixed(_unwrapped(_load(key, path), path), like)
    for name, array in like.items():
        found = tensors[name].shape if name in tensors else array.shape
        if found != array.shape and (classes, *found[1:]) == array.shape:
            tensors[name] = torch.from_numpy(array)
    # Checkpoints from before PyTorch 0.4.1 lack these counters, and many exports drop them.
    counters = {name for name in like if name.endswith("num_batches_tracked")}
    differences = {
        "missing": sorted(like.keys() - tensors.keys() - counters),
        "not in the model": sorted(tensors.keys() - like.keys()),
        "of another shape": [
            f"{name} is {tuple(tensors[name].shape)}, not {array.shape}"
            for name, array in like.items()
            if name in tensors and tensors[name].shape != array.shape
        ],
    }
    if lines := [f"{fault}: {abridged(names, 6, '; ')}" for fault, names in differences.items() if names]:
        raise InputError(
            f"{key}: {path} does not fit the model. Check model.name, and remove keys that are not "
            "the model's. It needs one output for each class, even of two; data.classes names them. "
            "These keys differ:\n  " + "\n  ".join(lines)
        )
    weights = {}
    for name, array in like.items():
        tensor = tensors.get(name, torch.zeros(array.shape)).detach()
        weights[name] = tensor.to(torch.from_numpy(array).dtype).numpy().copy(order="C")
    if broken := [name for name, array in weights.items() if diverged(array, like[name])]:
        raise InputError(f"{key}: {path} has NaN or infinite values in {abridged(broken, 6)}. Use another.")
    return weights


def _load(key: str, path: Path) -> object:
    if not path.is_file():
        raise InputError(f"{key}: {path} is not a file. Name a .safetensors or .pt file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{key}: {path} is over 8 GiB, the limit for a checkpoint. {SAVE_AGAIN}")
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9).endswith(b"{")  # its JSON header follows its length
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(HARMLESS), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise InputError(f"{key}: no permission to read {path}. Ask its owner for access.") from None
    except Exception as error:  # a damaged file can raise nearly anything
        found = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
        fault = "is damaged, or is neither safetensors nor a PyTorch state dict (TorchScript is not one)"
        if found:
            fault = f"holds a pickled object ({found[1]}), which could run code, so it is not loaded"
        raise InputError(f"{key}: {path} {fault}. {SAVE_AGAIN}") from None


def _unwrapped(content: object, path: Path) -> dict[str, torch.Tensor]:
    for _ in WRAPPERS:  # a bound, since a pickle can hold itself
        if isinstance(content, Mapping):
            inner = (content[name] for name in WRAPPERS if isinstance(content.get(name), Mapping))
            content = next(inner, content)
    items = content.items() if isinstance(content, Mapping) else ()
    if tensors := {str(name): value for name, value in items if isinstance(value, torch.Tensor)}:
        return tensors
    keys = f" Its keys are: {abridged([name for name, _ in items])}." if items else ""
    raise InputError(f"{path} has no weights at its top, or under {', '.join(WRAPPERS)}.{keys} {SAVE_AGAIN}")


def _unprefixed(tensors: dict[str, torch.Tensor], like: Weights) -> dict[str, torch.Tensor]:
    """The model's own names may start with such a prefix too, so the best match wins."""
    candidates = [tensors]
    while prefix := next((p for p in PREFIXES if any(name.startswith(p) for name in tensors)), None):
        tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        if len(tensors) == len(candidates[0]):
            candidates.append(tensors)
    return max(candidates, key=lambda each: len(each.keys() & like.keys()))
