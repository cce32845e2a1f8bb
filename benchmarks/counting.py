"""Counts the images that pass through a model, as a measure of compute that no clock disturbs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass
class Passes:
    """The images that have entered any model, with gradients on and with gradients off."""

    trained: int = 0
    forward_only: int = 0


@contextmanager
def counting() -> Iterator[Passes]:
    """Yield the count for the block. An image enters where a convolution takes three colour channels."""
    passes = Passes()

    def count(layer: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if not (isinstance(layer, torch.nn.Conv2d) and layer.in_channels == 3):
            return
        if torch.is_grad_enabled():
            passes.trained += len(inputs[0])
        else:
            passes.forward_only += len(inputs[0])

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield passes
