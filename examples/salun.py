"""SalUn (Fan et al., 2024), as a method with a mask, and with forget and retain images in one loss."""

from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from iff_fcu_app.extend import Method, Section, TrainClient, Weights


class SalUnClient(TrainClient):
    def measure(self, model: nn.Module) -> dict[str, Any]:
        for images, labels in self.one_epoch():
            (len(labels) * super().loss(model, images, labels)).backward()
        return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}

    def loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        retain_images, retain_labels = self.retain_batch()
        logits = self.logits(model, torch.cat([images, retain_images]))
        random_labels = torch.randint_like(labels, logits.shape[1])
        return 2 * nn.functional.cross_entropy(logits, torch.cat([random_labels, retain_labels]))

    def optimiser(self, model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        for name, mask in self.arrays["mask"].items():
            parameter = model.get_parameter(name)
            parameter.register_hook(torch.tensor(mask, device=parameter.device).mul)
        return torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9)


class SalUn(Method):
    client = SalUnClient
    needs = ("leaving-site", "retain-data")

    class Options(Section):
        salient: float = Field(default=0.5, gt=0, le=1)
        steps: int = Field(default=20, ge=1)
        learning_rate: float = Field(default=0.01, gt=0)

    def forget(self, weights: Weights) -> Weights:
        gradient = self.ask(weights, [self.leaving])[self.leaving]
        saliency = np.abs(self.vector(gradient))
        mask = self.with_vector(gradient, saliency >= np.quantile(saliency, 1 - self.options.salient))
        rate, steps = self.options.learning_rate, self.options.steps
        models = self.fit(weights, [self.leaving], learning_rate=rate, steps=steps, arrays={"mask": mask})
        return models[self.leaving]
