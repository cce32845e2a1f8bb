"""FedEraser (Liu et al., 2021): replay the training without the site, in new directions at old lengths."""

import math

import numpy as np
from pydantic import Field

from iff_fcu_app.core.config import Section
from iff_fcu_app.core.weights import Vector, Weights, with_norm
from strategies.method import Method


class FedEraser(Method):
    needs = ("history",)
    in_turn = False
    replaces_weights = True
    settings_read = ("recover.",)

    class Options(Section):
        interval: int = Field(default=2, ge=1, le=10_000)  # between the rounds that are replayed
        ratio: float = Field(default=0.5, gt=0, le=1)  # of the local steps

    def forget(self, weights: Weights) -> Weights:
        train, shares = self.settings.train, self.shares(self.sites)
        # The first round began from weights that hold nothing of any site, so it needs no calibration.
        first = sum(share * self.vector(self.history.first_update(site)) for site, share in shares.items())
        weights = self.with_vector(self.initial, self.vector(self.initial) + first)
        later = range(1 + self.options.interval, train.rounds + 1, self.options.interval)
        for done, number in enumerate(later, 1):
            rate = self.scheduled(train.learning_rate, number, train.rounds)
            steps = math.ceil(self.options.ratio * train.local_steps)
            models, norms = (
                self.fit(weights, self.sites, learning_rate=rate, steps=steps),
                self.history.update_norms(number),
            )
            update = sum(
                q * self._calibrated(models[site], weights, norms[site]) for site, q in shares.items()
            )
            weights = self.with_vector(self.average(models), self.vector(weights) + update)
            self.report(done, len(later))
        return weights

    def _calibrated(self, model: Weights, start: Weights, norms: Vector) -> Vector:
        updates = (np.subtract(model[name], start[name], dtype=np.float64).ravel() for name in self.trainable)
        return np.concatenate([with_norm(update, norm) for update, norm in zip(updates, norms, strict=True)])
