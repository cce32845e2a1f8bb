"""FedOSD (Pan et al., 2025): unlearn at right angles to the other sites' gradients, and never walk back."""

from collections.abc import Mapping

import numpy as np
from pydantic import Field

from iff_fcu_app.core.config import Rate, Section
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Result
from iff_fcu_app.core.store.history import History
from iff_fcu_app.core.weights import Vector, Weights, with_norm
from strategies.method import Method

SMALLEST_SINGULAR_VALUE = 1e-6


class FedOsd(Method):
    needs = ("leaving-site",)
    settings_read = ("recover.",)

    class Options(Section):
        rounds: int = Field(default=10, ge=1, le=10_000)
        learning_rate: Rate = 4e-3  # with the rounds, the product of the authors' 100 and 4e-4

    def run(
        self, weights: Weights, checkpoint: CheckpointFolder, history: History | None = None
    ) -> tuple[Weights, Result]:
        self._trained = self.vector(weights)  # here, since a resumed recovery does not pass through `forget`
        return super().run(weights, checkpoint, history)

    def forget(self, weights: Weights) -> Weights:
        rate = self.options.learning_rate
        for done in range(self.options.rounds):
            self.report(done, self.options.rounds)
            calls = self.calls(weights, [self.leaving], "clients.fedosd:UnlearningLossClient", rate)
            calls += self.calls(weights, self.sites, "clients.fedosd:SgdClient", rate)
            start = self.vector(weights)
            own, *others = (
                (start - self.vector(model)) / rate for model in self.gather(calls, weights).values()
            )
            weights = self.with_vector(weights, start - rate * _orthogonal(own, np.array(others)))
        self.report(self.options.rounds, self.options.rounds)
        return weights

    def aggregate(self, weights: Weights, models: Mapping[str, Weights]) -> Weights:
        start = self.vector(weights)
        away = with_norm(start - self._trained, 1)
        updates = (self.vector(model) - start for model in models.values())
        total = sum(with_norm(each - (each @ away) * away, np.linalg.norm(each)) for each in updates)
        return self.with_vector(self.average(models), start + total / len(models))


def _orthogonal(gradient: Vector, others: Vector) -> Vector:
    values, axes = np.linalg.eigh(others @ others.T)
    axes, values = axes[:, values > SMALLEST_SINGULAR_VALUE], values[values > SMALLEST_SINGULAR_VALUE]
    along = axes @ (axes.T @ (others @ gradient) / values) @ others
    return with_norm(gradient - along, np.linalg.norm(gradient))
