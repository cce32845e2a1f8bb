"""Users' own architectures, and checkpoints from elsewhere."""

import argparse
import re
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.ml.checkpoints import read_checkpoint
from iff_fcu_app.ml.features import features
from tests.support.helpers import TINY, do, flags, manual_code, model_bytes, noise


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes my_model.py, by default the manual's, in the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(code=None):
        sys.modules.pop("my_model", None)
        (tmp_path / "my_model.py").write_text(code or manual_code("models")[0])
        return "model.name=my_model:build"

    yield write
    sys.modules.pop("my_model", None)


def test_the_manuals_model_unlearns_and_loads_in_plain_pytorch(module, tmp_path):
    do("run", tmp_path / "runs/mine", module(), "audit.retrains=1")
    run = RunFolder(tmp_path / "runs/mine")
    assert model_bytes(run.path) != model_bytes(run.origin.folder)
    noise(tmp_path / "image.png", 0)
    exec(manual_code("models")[1], scope := {})
    (prediction,) = api.predict("runs/mine", "image.png")
    assert scope["probabilities"] == pytest.approx(prediction.probabilities, abs=1e-6)

    module(manual_code("models")[0].replace("64", "48"))
    with pytest.raises(InputError, match="no longer builds the model"):
        api.unlearn(run.path, site="site-2")


def test_features_are_what_the_classifier_receives():
    nn, images = torch.nn, torch.randn(2, 3, 4, 4)
    dense = nn.Sequential(nn.Flatten(), nn.Linear(48, 5), nn.ReLU(), nn.Linear(5, 2))
    torch.testing.assert_close(features(dense, images), dense[:3](images))
    full = nn.Sequential(nn.Conv2d(3, 5, 1), nn.Conv2d(5, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    torch.testing.assert_close(features(full, images), full[0](images).mean((2, 3)))


def returning(model):
    return f"from torch import nn\ndef build(num_classes): return {model}"


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        ("pass", "yours:build", "no module 'yours'.*model.path"),
        ("pass", "my_model:make", "no function 'make'"),
        ("pass", "a/b:c", "not of the form module:function"),
        ("import absent", "my_model:build", "line 1 of .*my_model.py: ModuleNotFoundError"),
        ("def build(): pass", "my_model:build", "num_classes"),
        (returning("1 / 0"), "my_model:build", "line 2 of .*ZeroDivisionError"),
        (returning("None"), "my_model:build", "returned NoneType"),
        (returning("nn.Conv2d(1, 10, 3)"), "my_model:build", "must take RGB images"),
        (returning("nn.Conv2d(3, 10, 16)"), "my_model:build", r"returns \(2, 10, 1, 1\)"),
        (
            returning("nn.Sequential(nn.Flatten(), nn.Linear(768, 10))"),
            "my_model:build",
            "no trainable layer",
        ),
    ],
)
def test_a_bad_model_is_refused_before_any_work(command, module, tmp_path, code, name, message):
    module(code)
    status, out, err = command("run", *flags(*TINY, f"model.name={name}"))
    assert (status, out) == (2, "") and re.search(message, err), err
    assert not (tmp_path / "runs").exists()


def prefixed(prefix, state):
    return OrderedDict((prefix + name, tensor) for name, tensor in state.items())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": prefixed("module.", state), "epoch": 3, "best": np.float64(0.9)},
        lambda state: {"model": state, "optimizer": {"state": {}}, "args": argparse.Namespace(lr=1)},
        lambda state: {"state_dict": prefixed("model._orig_mod.", state)},
        lambda state: {name: tensor.double() for name, tensor in state.items()},
    ],
)
def test_checkpoints_as_training_scripts_save_them(origin, tmp_path, wrap):
    torch.save(wrap(load_file(origin / "model.safetensors")), tmp_path / "a.pth")
    weights = read_checkpoint("key", tmp_path / "a.pth", like=RunFolder(origin).initial_weights())
    for name, array in RunFolder(origin).current_model().items():
        np.testing.assert_array_equal(weights[name], array, strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"fc.bias": torch.zeros(7)}, r"fc.bias is \(7,\), not \(10,\)"),
        (lambda state: state | {"aux.bias": torch.zeros(7)}, "not in the model: aux.bias"),
        (lambda state: {k: v for k, v in state.items() if k != "fc.bias"}, "missing: fc.bias"),
        (
            lambda state: state | {"fc.bias": torch.full((10,), torch.nan)},
            "NaN or infinite values in fc.bias",
        ),
        (lambda state: {"ema": state}, "Its keys are: ema"),
        (lambda state: torch.nn.Linear(1, 1), r"pickled object \(torch.nn.modules.linear.Linear\)"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_with_its_keys(origin, tmp_path, change, message):
    torch.save(change(load_file(origin / "model.safetensors")), tmp_path / "a.pt")
    with pytest.raises(InputError, match=message):
        read_checkpoint("key", tmp_path / "a.pt", like=RunFolder(origin).initial_weights())


@pytest.mark.parametrize("method", ["iff-fcu", "fcu", "finetune", "retrain"])
def test_an_imported_model_unlearns_as_if_it_had_been_trained_here(origin, trained, tmp_path, method):
    run = tmp_path / "imported"
    files = (f"model.checkpoint={origin}/model.safetensors", f"model.downgraded={origin}/initial.safetensors")
    assert not any(exchange.kind == "train" for exchange in do("train", run, *files).exchanges)
    assert model_bytes(run) == model_bytes(origin)
    do("unlearn", run, *files, f"unlearn.method={method}")
    do("unlearn", trained, f"unlearn.method={method}")
    assert model_bytes(run) == model_bytes(trained)


def test_an_imported_model_gets_new_weights_as_its_downgraded_one_and_needs_its_file_once(origin, tmp_path):
    save_file(load_file(origin / "model.safetensors"), file := tmp_path / "a.safetensors")
    do("train", tmp_path / "run", f"model.checkpoint={file}")
    file.unlink()
    grid = do("unlearn", tmp_path / "run", f"model.checkpoint={file}")
    (sent,) = [exchange.arrays for exchange in grid.exchanges if exchange.client == "IffFcuClient"]
    np.testing.assert_equal(sent["downgraded"], RunFolder(origin).initial_weights())


@pytest.mark.parametrize(
    "disguise",
    [
        lambda state: state,
        lambda state: {name: tensor.half() for name, tensor in state.items()},
        lambda state: state | {"fc.weight": torch.zeros_like(state["fc.weight"])},
        lambda state: {name: 2 * t if "running_var" in name else t for name, t in state.items()},
    ],
    ids=["the same", "rounded", "another head", "other statistics"],
)
def test_a_downgraded_model_equal_to_the_trained_one_is_refused(command, origin, tmp_path, disguise):
    torch.save(disguise(load_file(origin / "model.safetensors")), tmp_path / "a.pt")
    files = (f"model.checkpoint={origin}/model.safetensors", "model.downgraded=a.pt")
    status, _, err = command("train", "--out", "run", *flags(*TINY, *files))
    assert status == 2 and "equals the trained one" in err
    assert not (tmp_path / "run").exists()


def test_a_downgraded_model_may_have_a_classifier_for_other_classes(origin, tmp_path):
    state = load_file(origin / "initial.safetensors")
    save_file(
        state | {"fc.weight": torch.ones(1000, 32), "fc.bias": torch.ones(1000)}, file := tmp_path / "a.bin"
    )
    do("train", tmp_path / "run", f"model.checkpoint={origin}/model.safetensors", f"model.downgraded={file}")
    np.testing.assert_equal(
        RunFolder(tmp_path / "run").initial_weights(), RunFolder(origin).initial_weights()
    )


def test_a_model_may_have_an_infinite_constant_and_a_forward_head(module, tmp_path):
    name = module(
        manual_code("models")[0].replace("return", "model =")
        + "    import torch; model.register_buffer('mask', torch.tensor([0, -torch.inf]))\n"
        + "    model.forward_head = lambda x: x\n    return model"
    )
    do("run", tmp_path / "run", name)
    assert RunFolder(tmp_path / "run").current_model()["mask"].tolist() == [0, -np.inf]


ALIASED = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 2, 2).requires_grad_(False)
        self.wide, self.head = nn.Linear(512, 8), nn.Linear(8, classes)
        self.whole = nn.Sequential(self.stem, nn.Flatten(), self.wide, nn.Tanh(), self.head)

    def forward(self, images):
        return self.whole(images)

def build(num_classes):
    return Net(num_classes)
"""


@pytest.mark.parametrize("method", ["ledger", "iff-fcu", "not"])
def test_a_layer_with_two_names_behind_a_frozen_one_is_unlearned(module, tmp_path, method):
    settings = (module(ALIASED), f"unlearn.method={method}", "unlearn.learning-rate=auto")
    grid = do("run", tmp_path / "run", *settings, "unlearn.insist=true")
    before = RunFolder(tmp_path / "run").origin.model()
    after = [e for e in grid.exchanges if e.client == "TrainClient"][-1].arrays["model"]
    assert np.abs(after["wide.weight"] - before["wide.weight"]).max() > 1e-4
    np.testing.assert_equal(after["wide.weight"], after["whole.2.weight"])
    np.testing.assert_equal(after["stem.weight"], before["stem.weight"])
