"""Chooses the device and the precision."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.ml.cpu_convolution import replace_convolutions

if TYPE_CHECKING:
    from iff_fcu_app.core.config import ComputeSettings

KEPT_SHARE = 0.25  # of a GPU's memory. Images may fill it up to here, and the rest is for the models.
MOST_KEPT_BYTES = 2**32  # of one site, since they pass through the host's memory in one piece


@dataclass(frozen=True)
class Device:
    target: torch.device
    bf16: bool

    @classmethod
    def choose(cls, compute: "ComputeSettings") -> "Device":
        cuda = compute.device != "cpu" and torch.cuda.is_available()
        if compute.device == "cuda" and not cuda:
            raise InputError("compute.device = 'cuda', but PyTorch finds no GPU. Choose from: auto, cpu.")
        if cuda:
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = torch.cpu._is_avx512_bf16_supported()  # true on AMX processors too
        # Emulated bf16 is slower than fp32, so only an explicit request gets it.
        bf16 = native if compute.precision == "auto" else compute.precision == "bf16"
        return cls(torch.device("cuda" if cuda else "cpu"), bf16)

    def place(self, model: nn.Module, channels_last: bool) -> nn.Module:
        # As model.to(memory_format=...), which fails on models that have 5-D tensors.
        for parameter in model.to(self.target).parameters():
            if channels_last and parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
        if self.target.type == "cpu":
            replace_convolutions(model, channels_last, self.bf16)
        return model

    def can_keep(self, size: int) -> bool:
        """That many more bytes of images. The CPU has the mapped cache instead."""
        if self.target.type != "cuda" or size > MOST_KEPT_BYTES:
            return False
        free, total = torch.cuda.mem_get_info()  # which counts the other workers' too
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return bool(total - free - cached + size <= KEPT_SHARE * total)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.target.type, dtype=torch.bfloat16, enabled=self.bf16)

    def logits(self, model: nn.Module, images: Tensor) -> Tensor:
        """In fp32, for a loss."""
        with self.autocast():
            logits: Tensor = model(images)
        return logits.float()

    def __str__(self) -> str:
        name = f"cuda ({torch.cuda.get_device_name()})" if self.target.type == "cuda" else "cpu"
        return f"{name}, {'bf16' if self.bf16 else 'fp32'}"


def to_device(tensor: Tensor, target: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU does not wait for the work that is queued there."""
    if target.type == "cuda" and tensor.device.type == "cpu":
        tensor = tensor.pin_memory()
    return tensor.to(target, non_blocking=True)
