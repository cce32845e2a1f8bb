"""What is done for speed must change no result. The times themselves are for benchmarks/."""

import copy
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from iff_fcu_app.core import weights
from iff_fcu_app.core.packing import pack, view
from iff_fcu_app.ml import cpu_convolution
from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.unlearning.frozen import FrozenModel
from tests.support.helpers import ROOT, do, model_bytes

CPU = Device(torch.device("cpu"), bf16=False)
PAIRS = st.tuples(st.integers(1, 3), st.integers(1, 3))


@given(PAIRS, PAIRS, PAIRS, PAIRS, st.booleans())
def test_a_convolution_as_a_product_equals_pytorchs_in_float64(size, kernel, stride, dilation, bias):
    torch.manual_seed(0)
    padding = tuple(d * (k // 2) for d, k in zip(dilation, kernel, strict=True))
    plain = nn.Conv2d(3, 5, kernel, stride, padding, dilation, bias=bias).double()
    images, results = torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True), []
    with mock.patch.multiple(cpu_convolution, LARGE_KERNEL=1, TINY_MAP=100):
        for layer in (plain, CPU.place(copy.deepcopy(plain), channels_last=True)):
            output = layer(images)
            results.append((output, *torch.autograd.grad(output.sin().sum(), [images, *layer.parameters()])))
    assert "Convolution" in results[0][0].grad_fn.name() and "Convolution" not in results[1][0].grad_fn.name()
    torch.testing.assert_close(*results)


def test_a_large_kernel_trains_after_inference_and_keeps_a_users_layout():
    layer, images = nn.Conv2d(1024, 512, 1), torch.randn(2, 1024, 2, 2, requires_grad=True)
    assert CPU.place(layer, channels_last=False)(images).is_contiguous()
    CPU.place(layer, channels_last=True)
    with torch.inference_mode():
        layer(images)
    (gradient,) = torch.autograd.grad(layer(images).sum(), images)
    torch.testing.assert_close(gradient[0, :, 0, 0], layer.weight.sum(0).flatten())


def test_a_users_model_with_computed_weights_and_a_late_buffer_unlearns(tmp_path):
    (tmp_path / "odd.py").write_text(
        "import timm, torch\n"
        "def build(num_classes):\n"
        "    model = timm.create_model('test_resnet', num_classes=num_classes)\n"
        "    torch.nn.utils.spectral_norm(model.layer1[0].conv1)\n"
        "    model.register_buffer('late', None, persistent=False)\n"
        "    model.maxpool.register_forward_hook(lambda *_: setattr(model, 'late', torch.ones(1)))\n"
        "    return model\n"
    )
    do(
        "run",
        run := tmp_path / "run",
        "model.name=odd:build",
        f"model.path={tmp_path}",
        "unlearn.insist=true",
    )
    assert model_bytes(run) != model_bytes(run / "origin")


def with_statistics(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.running_mean, layer.running_var, layer.weight.data, layer.bias.data):
                tensor.uniform_(0.2, 1)
    return model.eval()


def norms_in(model):
    return sum(
        isinstance(layer, nn.BatchNorm2d) and "forward" not in vars(layer) for layer in model.modules()
    )


@pytest.mark.parametrize(
    ("name", "left"),
    # In DenseNet, a norm that follows a concatenation has no convolution to go into.
    [("resnet18", 0), ("densenet121", 58 + 3 + 1), ("test_efficientnet", 0), ("test_vit", 0)],
)
def test_a_frozen_model_answers_as_it_did_in_float64(name, left):
    torch.manual_seed(0)
    model = with_statistics(
        timm.create_model(name, num_classes=3, **{"img_size": 32} if "vit" in name else {})
    )
    images, exact = torch.randn(3, 3, 32, 32), copy.deepcopy(model).double()
    frozen = FrozenModel(CPU.place(model, channels_last=True), CPU, (3, 32, 32))
    wanted = exact.forward_head(exact.forward_features(images.double()), pre_logits=True)
    found = frozen.features(images)
    assert norms_in(model) == left
    assert not found.requires_grad and (found - wanted).norm() < 1e-5 * wanted.norm()


def test_a_frozen_model_answers_in_bf16_too():
    torch.manual_seed(0)
    model, images = with_statistics(timm.create_model("resnet10t", num_classes=3)), torch.randn(2, 3, 16, 16)
    expected = model.forward_head(model.forward_features(images), pre_logits=True)
    device = Device(torch.device("cpu"), bf16=True)
    found = FrozenModel(device.place(model, channels_last=True), device, (3, 16, 16)).features(images)
    assert found.dtype == torch.bfloat16 and (found - expected).norm() < 0.02 * expected.norm()


def test_a_norm_stays_if_its_convolution_has_another_use():
    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(3))
            self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(3))

        def forward(self, x):
            x = self.norms[0](skipped := self.convs[0](x)) + skipped
            x = self.convs[1](self.norms[1](self.convs[1](x)))
            return self.norms[2](self.convs[2](x)).mean((2, 3))

        pretrained_cfg, forward_features, forward_head = None, forward, lambda self, z, **_: z  # as timm's

    torch.manual_seed(0)
    forked, images = with_statistics(Forked()), torch.randn(2, 3, 8, 8)
    expected = forked(images)
    torch.testing.assert_close(FrozenModel(forked, CPU, (3, 8, 8)).features(images), expected)
    assert norms_in(forked) == 2


@given(
    st.dictionaries(
        st.text(), arrays.arrays(st.sampled_from("?Bqefd"), arrays.array_shapes(min_dims=0, min_side=0))
    )
)
def test_packed_weights_come_back_whole_aligned_and_without_a_copy(given):
    block = pack({name: array.T for name, array in given.items()})
    found = view(block)
    assert list(found) == sorted(given)
    for name, array in found.items():
        np.testing.assert_array_equal(array, given[name].T, strict=True)
        assert array.flags.aligned and (not array.size or np.shares_memory(array, np.frombuffer(block, "B")))


@pytest.mark.parametrize(
    "block", [b"", b"{\n", b"[1]\n", b'[["a", "O", [1]]]\n' + bytes(99), pack({"a": np.ones(9)})[:-16]]
)
def test_other_bytes_are_not_taken_for_weights(block):
    with pytest.raises((TypeError, ValueError)):
        view(block)


def test_the_average_is_the_same_in_pieces(monkeypatch):
    monkeypatch.setattr(weights, "PIECE", 7)
    first, second = np.random.default_rng(0).normal(size=(2, 5, 6)).astype(np.float32)
    mean = weights.weighted_average([{"w": first}, {"w": np.asfortranarray(second)}], [1, 3])["w"]
    np.testing.assert_array_equal(mean, (first.astype(float) / 4 + second.astype(float) * 0.75).astype("f4"))


def test_images_that_are_kept_as_on_a_gpu_give_the_same_model(tmp_path):
    overrides = ("marker.sites=[site-1]", "train.augment=[flip]", "unlearn.insist=true")
    do("run", tmp_path / "streamed", *overrides)
    with mock.patch.object(Device, "can_keep", return_value=True) as asked:
        do("run", tmp_path / "kept", *overrides)
    assert model_bytes(tmp_path / "kept") == model_bytes(tmp_path / "streamed")
    assert (
        asked.call_count == 2 * 3 + 1
    )  # twice for each site, in its first round only, and once for the pool


class Reads(TorchDispatchMode):
    """Counts the operations in which the CPU would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        waits = function.overloadpacket.__name__ in (
            "_local_scalar_dense",
            "nonzero",
            "equal",
            "masked_select",
        )
        self.count += waits
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("form", ["3e-4", "auto"])
def test_more_steps_read_nothing_more_back_from_the_device(form, tmp_path):
    counts, augment = [], "train.augment=[flip,transpose,brightness,blur,affine]"
    for steps in (2, 4):
        more = (
            f"train.local-steps={steps}",
            f"unlearn.steps={steps}",
            f"unlearn.learning-rate={form}",
            augment,
        )
        # Adam's count of its steps lies on the CPU.
        with mock.patch("torch.optim.adam._get_value", lambda count: float(count.numpy())), Reads() as reads:
            do(
                "run",
                tmp_path / str(steps),
                *more,
                "train.rounds=1",
                "recover.rounds=1",
                "unlearn.insist=true",
            )
        counts.append(reads.count)
    assert counts[0] == counts[1] > 0


WITH_TORCH_AND_TIMM = """
import argparse, pathlib, sys
sys.modules.update(dict.fromkeys("flwr ray pydantic pandas scipy sklearn psutil pydicom typer".split()))
from benchmarks import steps
steps.write_jpegs(folder := pathlib.Path(sys.argv[1]))
for job in ("train", "unlearn", "fgmp"):
    sizes = {"size": 32, "batch_size": 16, "steps": 2, "warm_up": 1}
    options = argparse.Namespace(job=job, model="test_resnet", device="cpu", folder=folder, **sizes)
    for side in (steps.as_baseline, lambda *arguments: steps.as_ours(*arguments, bf16=False)):
        print(list(steps.timed(side, options, 0).values())[-1])
"""


def test_the_step_benchmark_needs_torch_and_timm_alone_and_its_sides_agree(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", WITH_TORCH_AND_TIMM, tmp_path], cwd=ROOT)
    theirs, ours = np.array(output.split(), float).reshape(3, 2).T
    assert (abs(ours / theirs - 1) < [0.05, 0.05, 1e-5]).all()  # the first two see other batches
