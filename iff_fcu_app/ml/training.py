"""Ordinary local training, and inference."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from iff_fcu_app.ml.device import Device, to_device

if TYPE_CHECKING:
    from iff_fcu_app.core.config import TrainSettings


def adam(model: nn.Module, settings: "TrainSettings", learning_rate: float) -> torch.optim.Adam:
    """Return the Adam optimiser that the training uses.

    Args:
        model: The model whose parameters it changes.
        settings: Gives the betas and the weight decay.
        learning_rate: The learning rate.
    """
    return torch.optim.Adam(
        model.parameters(), learning_rate, settings.betas, weight_decay=settings.weight_decay, fused=True
    )


def sgd(model: nn.Module, settings: "TrainSettings", learning_rate: float) -> torch.optim.SGD:
    """Return the SGD optimiser that the training uses. The arguments are those of `adam`."""
    return torch.optim.SGD(
        model.parameters(), learning_rate, settings.momentum, weight_decay=settings.weight_decay
    )


def train(
    model: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor]],
    optimiser: torch.optim.Optimizer,
    loss_of: Callable[[nn.Module, Tensor, Tensor], Tensor],
) -> float:
    """Take one step on each batch, and return the mean loss.

    Args:
        model: The model to train. It is put into train mode.
        batches: The images, which are on the model's device, with their targets.
        optimiser: The optimiser of the model's parameters.
        loss_of: Takes the model, the images and the targets, and returns the batch's loss.
    """
    model.train()
    losses = []
    for images, targets in batches:
        loss = loss_of(model, images, to_device(targets, images.device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


def infer(model: nn.Module, batches: Iterable[Tensor], device: Device) -> Iterator[Tensor]:
    """Yield a model's outputs for each batch, in fp32 and on the CPU.

    Args:
        model: The model to run. It is put into eval mode.
        batches: The images, on the model's device.
        device: Gives the precision.
    """
    model.eval()
    for images in batches:
        with torch.no_grad():
            outputs = device.logits(model, images).cpu()
        yield outputs
