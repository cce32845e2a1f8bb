"""Chooses the device and the precision."""

import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from iff_fcu_app.config import ComputeSettings
from iff_fcu_app.errors import InputError


@dataclass(frozen=True)
class Device:
    target: torch.device
    bf16: bool

    @classmethod
    def choose(cls, compute: ComputeSettings) -> "Device":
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
        for layer in model.modules() if self.bf16 and self.target.type == "cpu" else ():
            if isinstance(layer, nn.Conv2d) and layer.stride[-1] > 1:
                # A weak reference, so that the model is freed at once.
                layer.forward = partial(_convolve_safely, weakref.proxy(layer))  # type: ignore[method-assign]
        return model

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


def _convolve_safely(layer: Any, images: Tensor) -> Any:
    """In bf16, oneDNN gives garbage as the weights' gradient when the input is narrower than the stride."""
    if images.shape[-1] >= layer.stride[-1]:
        return layer.__class__.forward(layer, images)
    with torch.autocast("cpu", enabled=False):
        return layer.__class__.forward(layer, images.float())
