import pytest
import torch

from iff_fcu_app.core.config import ComputeSettings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.ml.device import Device


@pytest.mark.parametrize(
    ("side", "kernel", "stride"), [(1, 3, 2), (2, 7, 3), (3, 5, 4), (2, 3, 2), (1, 3, 1)]
)
def test_bf16_gradients_match_float64_on_inputs_narrower_than_the_stride(side, kernel, stride):
    torch.manual_seed(0)
    layer, images = torch.nn.Conv2d(64, 96, kernel, stride, kernel // 2), torch.randn(16, 64, side, side)
    (expected,) = torch.autograd.grad(layer.double()(images.double()).square().sum(), layer.weight)
    device = Device(torch.device("cpu"), bf16=True)
    layer = device.place(layer.float(), channels_last=True)
    for _ in range(5):
        torch.full((500_000,), torch.nan)  # for memory that is never initialised to hold
        with device.autocast():
            output = layer(images)
        (gradient,) = torch.autograd.grad(output.float().square().sum(), layer.weight)
        assert (gradient - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("precision", "volumes", "bf16"), [("auto", False, True), ("auto", True, False), ("bf16", True, True)]
)
def test_volumes_get_bf16_on_a_cpu_only_on_request(monkeypatch, precision, volumes, bf16):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert Device.choose(ComputeSettings(device="cpu", precision=precision), volumes).bf16 == bf16


@pytest.mark.parametrize(
    ("capability", "built_for", "expected"),
    [
        ((7, 0), ["sm_100", "sm_75", "sm_90a"], "cpu"),
        ((7, 5), ["sm_100", "sm_75", "sm_90a"], "cuda"),
        ((7, 0), ["sm_70", "sm_90"], "cuda"),
        ((9, 0), ["gfx90a"], "cuda"),
    ],
)
def test_a_gpu_that_pytorch_has_no_code_for_is_not_taken(monkeypatch, capability, built_for, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
    assert Device.choose(ComputeSettings(device="auto")).target.type == expected
    if expected == "cpu":
        with pytest.raises(InputError, match="older CUDA"):
            Device.choose(ComputeSettings(device="cuda"))


def test_fp32_on_a_gpu_is_repeatable_and_not_rounded_to_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    Device(torch.device("cuda"), bf16=False).place(torch.nn.Identity(), channels_last=False)
    assert torch.backends.cudnn.deterministic and not torch.backends.cudnn.allow_tf32
