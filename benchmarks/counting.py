"""Counts the images that pass through a model, as a measure of compute that no clock disturbs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

FIRST_LAYERS = ((torch.nn.Conv2d, 3), (torch.nn.Conv3d, 1))


@dataclass
class Passes:
    """The images that have entered any model, with gradients on and with gradients off."""

    trained: int = 0
    forward_only: int = 0


@contextmanager
def counting() -> Iterator[Passes]:
    """Yield the count for the block.

    An image enters where a convolution takes three colours, or a volume's one channel. The U-Net has two such
    convolutions, so compare only the counts of one network.
    """
    passes = Passes()

    def count(layer: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if not any(isinstance(layer, kind) and layer.in_channels == count for kind, count in FIRST_LAYERS):
            return
        if torch.is_grad_enabled():
            passes.trained += len(inputs[0])
        else:
            passes.forward_only += len(inputs[0])

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield passes
