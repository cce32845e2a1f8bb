"""Reads weights that were trained elsewhere, without running any code from the file."""

import argparse
import pickle
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from iff_fcu_app.core import events
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.weights import Weights, diverged

MAX_FILE_BYTES = 2**33
# The keys under which training scripts store a state dict.
WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")
# DataParallel, torch.compile and Lightning put these before the weights' names.
PREFIXES = ("module.", "_orig_mod.", "model.", "net.")
_UNPICKLE_SCALAR = np.float64(0).__reduce__()[0]  # the function that a pickled NumPy scalar calls
_UNPICKLE_ARRAY = np.empty(0).__reduce__()[0]
# Training scripts store their options and scores beside the weights. These types only hold values.
HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    np.ndarray,
    *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "?")),
    # These have one name in NumPy 1, and another in NumPy 2.
    *((_UNPICKLE_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((_UNPICKLE_ARRAY, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
]
SAVE_AGAIN = "Save only the weights, with torch.save(model.state_dict(), FILE)."


def read_checkpoint(key: str, path: Path, like: Weights, classes: int = 0) -> Weights:
    """Return the weights in a safetensors, PyTorch or .npz file, with a model's names, shapes and dtypes.

    Args:
        key: The setting that names the file, for the error messages.
        path: The file.
        like: Weights of the model that the file must fit.
        classes: If given, a classifier for another number of classes, such as ImageNet's, is replaced by
            the classifier of `like`.

    Raises:
        InputError: The file cannot be read safely, does not fit the model, or has NaN or infinite values.
    """
    tensors = _unwrapped(_load(key, path), path)
    if list(tensors) == [f"arr_{position}" for position in range(len(tensors))]:
        tensors = _by_position(key, path, list(tensors.values()), like)
    tensors = _unprefixed(_without_bystanders(tensors, like), like)
    _replace_classifier(tensors, like, classes)
    if differences := _differences(tensors, like):
        raise InputError(
            f"{key}: {path} does not fit the model. Check model.name, and remove keys that are not "
            "the model's. It needs one output for each class, even of two; data.classes names them. "
            "These keys differ:\n  " + "\n  ".join(differences)
        )
    weights = {}
    for name, array in like.items():
        tensor = tensors.get(name, torch.zeros(array.shape)).detach()  # a missing counter starts at zero
        weights[name] = tensor.to(torch.from_numpy(array).dtype).numpy().copy(order="C")
    if broken := [name for name, array in weights.items() if diverged(array, like[name])]:
        raise InputError(f"{key}: {path} has NaN or infinite values in {abridged(broken, 6)}. Use another.")
    return weights


def _by_position(key: str, path: Path, arrays: list[torch.Tensor], like: Weights) -> dict[str, torch.Tensor]:
    """Return nameless `arrays`, as Flower's users save them, under the names in the model's state dict."""
    if len(arrays) != len(like):
        raise InputError(
            f"{key}: {path} has {len(arrays):,} arrays without names, but the model's state dict has "
            f"{len(like):,}. Check model.name, and save all of the state dict, in its order."
        )
    return dict(zip(like, arrays, strict=True))


def _without_bystanders(tensors: dict[str, torch.Tensor], like: Weights) -> dict[str, torch.Tensor]:
    """Return those `tensors` that share a prefix, if they are the whole model and others lie beside it."""
    for prefix in PREFIXES:
        inside = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        if len(inside) < len(tensors) and _unprefixed(inside, like).keys() == like.keys():
            events.note(
                f"Ignored, being outside the model: {abridged(sorted(tensors.keys() - inside.keys()))}."
            )
            return inside
    return tensors


def _replace_classifier(tensors: dict[str, torch.Tensor], like: Weights, classes: int) -> None:
    """Replace each of the `tensors` that differs from its array in `like` only in the number of `classes`."""
    for name, array in like.items():
        if name in tensors:
            shape = tensors[name].shape
            if shape != array.shape and (classes, *shape[1:]) == array.shape:
                tensors[name] = torch.from_numpy(array)


def _differences(tensors: Mapping[str, torch.Tensor], like: Weights) -> list[str]:
    """Return a line for each way in which the names or the shapes of `tensors` differ from `like`."""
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
    return [f"{fault}: {abridged(names, 6, '; ')}" for fault, names in differences.items() if names]


def _load(key: str, path: Path) -> object:
    """Return the content of the file at `path`, whose format is told by its first bytes."""
    if not path.is_file():
        raise InputError(f"{key}: {path} is not a file. Name a .safetensors, .pt or .npz file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{key}: {path} is over 8 GiB, the limit for a checkpoint. {SAVE_AGAIN}")
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9).endswith(b"{")  # its JSON header follows its length
        if is_safetensors:
            return safetensors.torch.load_file(path)
        if path.suffix.lower() == ".npz":
            with np.load(path) as arrays:
                if sum(member.file_size for member in arrays.zip.infolist()) > MAX_FILE_BYTES:
                    raise ValueError  # it is reported as damaged
                return {name: torch.from_numpy(array) for name, array in arrays.items()}
        with torch.serialization.safe_globals(HARMLESS), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise InputError(f"{key}: no permission to read {path}. Ask its owner for access.") from None
    except Exception as error:  # a damaged file can raise nearly anything
        raise InputError(f"{key}: {path} {_describe_load_error(error)}. {SAVE_AGAIN}") from None


def _describe_load_error(error: Exception) -> str:
    """Return the words that say what is wrong with a file whose loading has raised `error`."""
    refused_object = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and refused_object:
        return f"holds a pickled object ({refused_object[1]}), which could run code, so it is not loaded"
    return "is damaged, or is neither safetensors, .npz nor a PyTorch state dict (TorchScript is not one)"


def _unwrapped(content: object, path: Path) -> dict[str, torch.Tensor]:
    """Return the state dict in a file's `content`, which may be nested under the keys in `WRAPPERS`."""
    for _ in range(len(WRAPPERS)):  # the depth has a limit, since a pickle can hold itself
        if isinstance(content, Mapping):
            inner = (content[name] for name in WRAPPERS if isinstance(content.get(name), Mapping))
            content = next(inner, content)
    items = content.items() if isinstance(content, Mapping) else ()
    if tensors := {str(name): value for name, value in items if isinstance(value, torch.Tensor)}:
        return tensors
    keys = f" Its keys are: {abridged([name for name, _ in items])}." if items else ""
    raise InputError(f"{path} has no weights at its top, or under {', '.join(WRAPPERS)}.{keys} {SAVE_AGAIN}")


def _unprefixed(tensors: dict[str, torch.Tensor], like: Weights) -> dict[str, torch.Tensor]:
    """Return `tensors` without the `PREFIXES` on their names.

    The model's own names may start with such a prefix too. So the prefixes come off one at a time, and the
    version that shares the most names with `like` wins.
    """
    candidates = [tensors]
    while prefix := _first_prefix(tensors):
        tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        if len(tensors) == len(candidates[0]):  # or else two names have become the same
            candidates.append(tensors)
    return max(candidates, key=lambda candidate: len(candidate.keys() & like.keys()))


def _first_prefix(names: Collection[str]) -> str | None:
    """Return the first of the `PREFIXES` that any of the `names` starts with."""
    for prefix in PREFIXES:
        if any(name.startswith(prefix) for name in names):
            return prefix
    return None
