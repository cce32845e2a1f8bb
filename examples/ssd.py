"""Selective synaptic dampening (Foster et al., 2024), as a method that gets arrays back from the sites.

iff-fcu compare RUN --class 3 --method examples/ssd.py:Ssd --set recover.rounds=0
"""

from typing import Any

import numpy as np
from pydantic import Field
from torch import autograd, nn

from iff_fcu_app.extend import Method, Section, TrainClient, Weights


class FisherClient(TrainClient):
    def measure(self, model: nn.Module) -> dict[str, Any]:
        # The Fisher diagonal, from each batch's squared gradient.
        parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        fisher, count = {name: 0 * each.detach() for name, each in parameters.items()}, 0
        for images, labels in self.one_epoch():
            gradients = autograd.grad(self.loss(model, images, labels), list(parameters.values()))
            fisher = {
                name: fisher[name] + len(labels) * g**2 for name, g in zip(fisher, gradients, strict=True)
            }
            count += len(labels)
        return {name: total / count for name, total in fisher.items()}


class Ssd(Method):
    client = FisherClient
    in_turn = False
    recalibrates = False
    replaces_weights = True

    class Options(Section):
        alpha: float = Field(default=10, gt=0)
        lambda_: float = Field(default=1, gt=0)

    def forget(self, weights: Weights) -> Weights:
        fishers = self.ask(weights, [*self.all_leaving, *self.sites])
        whole = self.vector(self.average(fishers))
        removed = self.vector(self.average({site: fishers[site] for site in self.all_leaving}))
        # Dampen the parameters that matter far more to the removed images than to all images.
        factors = np.minimum(self.options.lambda_ * whole / np.maximum(removed, 1e-30), 1)
        selected = removed > self.options.alpha * whole
        return self.with_vector(weights, self.vector(weights) * np.where(selected, factors, 1))
