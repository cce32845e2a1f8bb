"""The CUDA path, against float64 on the CPU. These tests need a GPU."""

import copy
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from torch.nn import functional

from iff_fcu_app import api
from iff_fcu_app.core.frozen import WEIGHT
from iff_fcu_app.core.registry import METHODS
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.cache import CACHE_VARIABLE
from iff_fcu_app.ml.augment import TRANSFORMS, augment
from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.features import features
from iff_fcu_app.ml.training import adam, train
from iff_fcu_app.ml.unlearning.contrastive import cosines, fusion_loss
from iff_fcu_app.ml.unlearning.fgmp import Fgmp
from iff_fcu_app.ml.unlearning.frozen import FrozenModel
from iff_fcu_app.ml.unlearning.step import LocalStage
from tests.jobs.test_tasks import FEW, FROZEN, GRAZ, PLANTED
from tests.ml.unlearning.test_fgmp import by_definition, fuse, fuse_as_released, pair, paper, released
from tests.support.helpers import EQUIPPED, TINY, here, model_bytes
from tests.support.shapes import COUNT, TASKS, write_study

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CUDA = ("compute.device=cuda", "compute.precision=auto")
# In a random network, bf16 flips many ReLUs, and so moves the gradient by a third on a CPU too.
PRECISIONS = pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 0.5)])
SHAPE = (3, 32, 32)


def network(seed):
    torch.manual_seed(seed)
    return timm.create_model("test_resnet", num_classes=3, zero_init_last=False)


def on_gpu(model, bf16):
    device = Device(torch.device("cuda"), bf16)
    return device.place(copy.deepcopy(model), channels_last=True), device


def gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def error(found, expected):
    return ((found.double().cpu() - expected).norm() / expected.norm()).item()


@PRECISIONS
def test_a_training_step_has_the_gradient_of_float64(bf16, tolerance):
    plain, images, labels = network(0), torch.randn(32, *SHAPE), torch.arange(32) % 3
    model, device = on_gpu(plain, bf16)
    expected = functional.cross_entropy(plain.double()(images.double()), labels)
    expected.backward()
    optimiser = adam(model, SimpleNamespace(betas=(0.9, 0.999), weight_decay=0), 1e-3)
    batches = [(images.cuda(), labels)]
    loss = train(model, batches, optimiser, lambda m, x, y: functional.cross_entropy(device.logits(m, x), y))
    assert loss == pytest.approx(expected.item(), rel=tolerance / 20)
    assert error(gradient(model), gradient(plain)) < tolerance


@PRECISIONS
def test_the_local_stage_has_the_loss_and_the_gradient_of_float64(bf16, tolerance):
    trained, downgraded, images = network(0), network(1), torch.randn(32, *SHAPE)
    model, device = on_gpu(trained, bf16)
    frozen = [FrozenModel(*on_gpu(each, bf16), SHAPE) for each in (trained, downgraded)]
    stage = LocalStage(*frozen, device, lambda *z: fusion_loss(*cosines(*z), 0.5), Fgmp("paper", 0.7).apply)
    loss = stage.run(model, [(images.cuda(), True)], torch.optim.SGD(model.parameters(), 0.1))["loss"]

    with torch.no_grad():
        away, towards = (features(each.double().eval(), images.double()) for each in (trained, downgraded))
    z = features(trained.train(), images.double())
    similarities = torch.stack([functional.cosine_similarity(z, each) for each in (towards, away)], dim=1)
    expected = -(similarities / 0.5).log_softmax(1)[:, 0].mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=tolerance / 20)
    assert error(gradient(model), gradient(trained)) < tolerance


@pytest.mark.parametrize("shape", [(5, 3, 3, 3), (3, 4, 1, 1), (60, 60, 3, 3)])
@pytest.mark.parametrize(("rule", "definition"), [(fuse, paper), (fuse_as_released, released)])
def test_fgmp_equals_its_float64_definition(shape, rule, definition):
    arrays = pair(shape)
    tensors = [torch.tensor(each).float().cuda().to(memory_format=torch.channels_last) for each in arrays]
    np.testing.assert_allclose(rule(*tensors, 0.7).cpu(), by_definition(*arrays, 70, definition), atol=2e-4)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_augmentation_equals_the_cpus(name):
    images = torch.rand(16, *SHAPE, generator=torch.manual_seed(0))
    found, expected = (augment(x, [name], np.random.default_rng(0)) for x in (images.cuda(), images.double()))
    assert error(found, expected) < 1e-3


@pytest.mark.parametrize("task", ["multilabel", "segmentation"])
def test_the_ridge_head_is_near_the_cpus_and_a_removal_is_exact(task, tmp_path, monkeypatch):
    def solved(name, *settings):
        monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / f"cache-{name}"))  # so that no feature is shared
        return here(api.train, out=tmp_path / name, overrides=[*study, *settings])[0].run

    study = [*write_study(tmp_path / "data", task), *FROZEN, "data.image-size=32"]
    runs = solved("cpu"), solved("gpu", *CUDA)
    expected, found = (torch.tensor(RunFolder(run).current_model()[WEIGHT]).double() for run in runs)
    assert 0 < error(found, expected) < 1e-3

    assert here(api.unlearn, runs[1], site=GRAZ, insist=True)[0].rows[-1].basis == "exact"
    assert api.verify(runs[1]).identical
    write_study(tmp_path / "data", task, [n for n in range(COUNT) if n // 2 % 3])
    assert model_bytes(runs[1]) == model_bytes(solved("without", *CUDA))


@pytest.mark.parametrize("method", [name for name in METHODS if name != "exact"])
def test_a_method_gives_the_same_bytes_twice(method, tmp_path):
    settings = [*TINY, *EQUIPPED, *CUDA, *["train.strategy=ffmu"] * (method == "ffmu")]
    run = here(api.train, out=tmp_path / "run", overrides=settings)[0].run
    twin = shutil.copytree(run, tmp_path / "twin")
    for folder in (run, twin):
        here(api.unlearn, folder, site="site-2", method=method, insist=True)
    assert all(np.isfinite(array).all() for array in RunFolder(run).current_model().values())
    assert model_bytes(run) == model_bytes(twin) != model_bytes(run / "origin")


@pytest.mark.parametrize("task", TASKS)
def test_a_task_is_trained_unlearned_audited_and_exported(task, tmp_path):
    settings = [*write_study(tmp_path / "data", task), *PLANTED, *FEW, *CUDA]
    run, twin = (here(api.train, out=tmp_path / name, overrides=settings)[0].run for name in ("run", "twin"))
    summary = here(api.unlearn, run, site=GRAZ, insist=True)[0]
    assert {"noise", "twins", "marker-margin", "score"} <= {check.name for check in summary.audit.checks}
    assert here(api.evaluate, run)[0].score >= 0
    out = None if task in ("multilabel", "own") else tmp_path / "out"
    assert api.predict(run, next((tmp_path / "data").glob("0.*")), out=out, progress=False)
    assert api.export(run, out=tmp_path / "model.onnx", progress=False).difference < 1e-4
    assert model_bytes(run / "origin") == model_bytes(twin)
