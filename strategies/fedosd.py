"""FedOSD (Pan et al., 2025): unlearn at right angles to the remaining sites' gradients."""

from collections.abc import Mapping

import numpy as np
from pydantic import Field

from iff_fcu_app.core.config import Rate, Section
from iff_fcu_app.core.weights import Vector, Weights, with_norm
from strategies.iterative import IterativeMethod

UNLEARNING_CLIENT = "clients.fedosd:UnlearningLossClient"
SGD_CLIENT = "clients.fedosd:SgdClient"
SMALLEST_SINGULAR_VALUE = 1e-6  # of the gradients' Gram matrix. Smaller ones count as zero.


class FedOsd(IterativeMethod):
    """Unlearns by orthogonal steepest descent, and keeps recovery from leading back to the trained model."""

    needs = ("leaving-site",)
    settings_read = ("recover.",)

    class Options(Section):
        """The settings under `options.fedosd`.

        Attributes:
            rounds: The number of rounds of unlearning.
            learning_rate: SGD's learning rate in those rounds. The two defaults have the same product as the
                authors' 100 rounds at 4e-4.
        """

        rounds: int = Field(default=10, ge=1, le=10_000)
        learning_rate: Rate = 4e-3

    @property
    def forget_rounds(self) -> int:
        """The number of rounds of unlearning."""
        return int(self.options.rounds)

    def forget_round(self, weights: Weights, number: int) -> Weights:
        """Move `weights` along the part of the leaving site's gradient that is orthogonal to the others."""
        rate = self.options.learning_rate
        others = self._sample(f"forget {self.leaving} {number}")
        calls = self._calls("train", weights, [self.leaving], UNLEARNING_CLIENT, {"learning-rate": rate})
        calls += self._calls("train", weights, others, SGD_CLIENT, {"learning-rate": rate})
        start = self.vector(weights)
        # The models come in the order of the calls, so the first gradient is the leaving site's.
        gradients = [(start - self.vector(model)) / rate for model in self._gather(calls, weights).values()]
        return self.with_vector(weights, start - rate * _orthogonal(gradients[0], np.array(gradients[1:])))

    def aggregate(self, weights: Weights, models: Mapping[str, Weights]) -> Weights:
        """Return the model after a round of recovery, which must not undo the unlearning.

        The updates from `weights` to `models` each lose their part along the line to the trained model, and
        are then averaged with equal weights.
        """
        start = self.vector(weights)
        away_from_trained = with_norm(start - self.vector(self._start_weights), 1)
        updates = (self.vector(model) - start for model in models.values())
        total = sum(_without_direction(update, away_from_trained) for update in updates)
        return self.with_vector(self.average(models), start + total / len(models))


def _without_direction(update: Vector, direction: Vector) -> Vector:
    """Return `update` without its part along the unit vector `direction`, at its old norm."""
    return with_norm(update - (update @ direction) * direction, np.linalg.norm(update))


def _orthogonal(gradient: Vector, others: Vector) -> Vector:
    """Return `gradient` without its part in the span of the rows of `others`, at its old norm."""
    values, axes = np.linalg.eigh(others @ others.T)
    nonzero = values > SMALLEST_SINGULAR_VALUE
    axes = axes[:, nonzero]
    values = values[nonzero]
    in_span = axes @ (axes.T @ (others @ gradient) / values) @ others
    return with_norm(gradient - in_span, np.linalg.norm(gradient))
