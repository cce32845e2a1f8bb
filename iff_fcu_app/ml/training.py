"""Ordinary local training, and inference."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from iff_fcu_app.ml.device import Device, to_device

if TYPE_CHECKING:
    from iff_fcu_app.core.config import TrainSettings


def adam(model: nn.Module, settings: "TrainSettings", learning_rate: float) -> torch.optim.Adam:
    return torch.optim.Adam(
        model.parameters(), learning_rate, settings.betas, weight_decay=settings.weight_decay, fused=True
    )


def train(
    model: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor]],
    optimiser: torch.optim.Optimizer,
    loss_of: Callable[[nn.Module, Tensor, Tensor], Tensor],
) -> float:
    """Take one step on each batch, and return the mean loss."""
    model.train()
    losses = []
    for images, labels in batches:
        loss = loss_of(model, images, to_device(labels, images.device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


@torch.no_grad()
def infer(model: nn.Module, batches: Iterable[Tensor], device: Device) -> Tensor:
    """The logits of all batches, on the CPU."""
    model.eval()
    with device.autocast():
        return torch.cat([model(images) for images in batches]).float().cpu()
