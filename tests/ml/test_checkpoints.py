"""Checkpoints as training scripts save them."""

import numpy as np
import pytest
import torch
from torch import nn

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.ml.checkpoints import read_checkpoint
from iff_fcu_app.ml.models import get_weights


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(11)), nn.BatchNorm1d(2))


STATE = network(1).state_dict()
SAVERS = {
    "positions.npz": lambda path: np.savez(path, *STATE.values()),
    "names.npz": lambda path: np.savez(path, **STATE),
    "scores.pt": lambda path: torch.save(
        {"state_dict": STATE, "auc": np.array([0.8]), "n": np.arange(2)}, path
    ),
    "loss.ckpt": lambda path: torch.save(
        {
            "state_dict": {f"model.{name}": value for name, value in STATE.items()}
            | {"criterion.weight": torch.ones(2)}
        },
        path,
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_they_load(tmp_path, name):
    SAVERS[name](tmp_path / name)
    weights = read_checkpoint("model.checkpoint", tmp_path / name, get_weights(network(0)))
    assert weights.keys() == STATE.keys() and all(np.array_equal(weights[key], STATE[key]) for key in STATE)


def test_arrays_that_do_not_fit_and_arrays_of_objects_are_refused(tmp_path):
    like = get_weights(network(0))
    np.savez(path := tmp_path / "a.npz", *list(STATE.values())[1:])
    with pytest.raises(InputError, match="26 arrays without names, but the model's state dict has 27"):
        read_checkpoint("model.checkpoint", path, like)
    np.savez(path, *reversed(STATE.values()))
    with pytest.raises(InputError, match="of another shape"):
        read_checkpoint("model.checkpoint", path, like)
    torch.save({"state_dict": STATE, "notes": np.array([None])}, path := tmp_path / "b.pt")
    with pytest.raises(InputError, match="Save only the weights"):
        read_checkpoint("model.checkpoint", path, like)
