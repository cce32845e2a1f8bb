"""Chooses the device and the precision."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.ml.cpu_convolution import replace_convolutions

if TYPE_CHECKING:
    from iff_fcu_app.core.config import ComputeSettings

# Images may fill a GPU's memory up to this share. The rest is for the models.
KEPT_SHARE = 0.25
# The most bytes of one site's images on a GPU, since they pass through the host's memory in one piece.
MOST_KEPT_BYTES = 2**32


@dataclass(frozen=True)
class Device:
    """Where a model computes, and in which precision.

    Attributes:
        target: PyTorch's device, which is the CPU or a GPU.
        bf16: Whether forward passes run in bf16, under autocast. Otherwise they run in fp32.
    """

    target: torch.device
    bf16: bool

    @classmethod
    def choose(cls, compute: "ComputeSettings", volumes: bool = False) -> "Device":
        """Return the device that the settings `compute` ask for, with each `auto` decided for this machine.

        With `volumes`, the device is for a model with 3D convolutions.

        Raises:
            InputError: The settings ask for a GPU, and there is none that PyTorch can use.
        """
        cuda = compute.device != "cpu" and torch.cuda.is_available()
        if compute.device == "cuda" and not cuda:
            raise InputError("compute.device = 'cuda', but PyTorch finds no GPU. Choose from: auto, cpu.")
        if cuda and _gpu_is_too_old():
            if compute.device == "cuda":
                raise InputError(
                    "compute.device = 'cuda', but this build of PyTorch has no code for so old a GPU. "
                    "Install a build for an older CUDA, or choose from: auto, cpu."
                )
            cuda = False
        if cuda:
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            # The check is true on AMX processors too. In a CPU's bf16, a 3D ResNet can train to NaN.
            native = torch.cpu._is_avx512_bf16_supported() and not volumes
        # Emulated bf16 is slower than fp32, so only an explicit request gets it.
        bf16 = native if compute.precision == "auto" else compute.precision == "bf16"
        return cls(torch.device("cuda" if cuda else "cpu"), bf16)

    def place(self, model: nn.Module, channels_last: bool) -> nn.Module:
        """Move `model` to this device, and return it. With `channels_last`, its kernels get that layout."""
        # model.to(memory_format=...) would do the same, but fails on models that have 5-D tensors.
        for parameter in model.to(self.target).parameters():
            if channels_last and parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
        if self.target.type == "cpu":
            replace_convolutions(model, channels_last, self.bf16)
            return model
        torch.backends.cudnn.deterministic = True  # otherwise a seed does not give the same model twice
        if not self.bf16:
            torch.backends.cudnn.allow_tf32 = False  # by default, convolutions round fp32 to 10 bits
        return model

    def can_keep(self, size: int) -> bool:
        """Return whether the GPU has room for `size` more bytes of images.

        On the CPU the answer is no, because the memory-mapped cache serves there.
        """
        if self.target.type != "cuda" or size > MOST_KEPT_BYTES:
            return False
        free, total = torch.cuda.mem_get_info()  # this counts the other workers' memory too
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return bool(total - free - cached + size <= KEPT_SHARE * total)

    def autocast(self) -> torch.autocast:
        """Return the context in which a forward pass runs in this device's precision."""
        return torch.autocast(self.target.type, dtype=torch.bfloat16, enabled=self.bf16)

    def logits(self, model: nn.Module, images: Tensor) -> Tensor:
        """Run `model` on `images` in this device's precision, and return the logits in fp32, for a loss."""
        with self.autocast():
            logits: Tensor = model(images)
        return logits.float()

    def __str__(self) -> str:
        name = f"cuda ({torch.cuda.get_device_name()})" if self.target.type == "cuda" else "cpu"
        return f"{name}, {'bf16' if self.bf16 else 'fp32'}"


def _gpu_is_too_old() -> bool:
    """Return whether the GPU's compute capability is below all that this build of PyTorch has code for."""
    built_for = re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability()
    return bool(10 * major + minor < min(map(int, built_for), default=0))


def to_device(tensor: Tensor, target: torch.device) -> Tensor:
    """Return `tensor` on the device `target`.

    A copy to a GPU goes through pinned memory, so that it does not wait for the work that is queued there.
    """
    if target.type == "cuda" and tensor.device.type == "cpu":
        tensor = tensor.pin_memory()
    return tensor.to(target, non_blocking=True)
