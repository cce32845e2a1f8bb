"""FedEraser (Liu et al., 2021): replay a shortened training without the leaving site."""

import math

import numpy as np
from pydantic import Field

from iff_fcu_app.core.config import Section
from iff_fcu_app.core.weights import Vector, Weights, with_norm
from strategies.method import Method


class FedEraser(Method):
    """Rebuilds the model from the initial weights, by replaying some of the training's rounds.

    In a replayed round, the remaining sites train briefly. Each new update keeps its direction, and is scaled
    to the norm that the site's update had in the original round. The paper calls that calibration.
    """

    needs = ("history",)
    in_turn = False
    replaces_weights = True
    settings_read = ("recover.",)

    class Options(Section):
        """The settings under `options.federaser`.

        Attributes:
            interval: The number of rounds from one replayed round to the next.
            ratio: The share of the training's local steps that a replayed round takes.
        """

        interval: int = Field(default=2, ge=1, le=10_000)
        ratio: float = Field(default=0.5, gt=0, le=1)

    def forget(self, weights: Weights) -> Weights:
        """Return the model that the replay builds. It takes nothing from the current `weights`."""
        train = self.settings.train
        shares = self.shares(self.sites)
        # The first round began from weights that hold nothing of any site, so it needs no calibration.
        update = sum(share * self.vector(self.history.first_update(site)) for site, share in shares.items())
        weights = self.with_vector(self.initial, self.vector(self.initial) + update)

        replayed_rounds = range(1 + self.options.interval, train.rounds + 1, self.options.interval)
        for done, number in enumerate(replayed_rounds, 1):
            rate = self.scheduled(train.learning_rate, number, train.rounds)
            steps = math.ceil(self.options.ratio * train.local_steps)
            models = self.fit(weights, self.sites, learning_rate=rate, steps=steps)
            norms = self.history.update_norms(number)
            update = sum(
                share * self._calibrated(models[site], weights, norms[site]) for site, share in shares.items()
            )
            weights = self.with_vector(self.average(models), self.vector(weights) + update)
            self.report(done, len(replayed_rounds))
        return weights

    def _calibrated(self, model: Weights, start: Weights, norms: Vector) -> Vector:
        """Return the update from `start` to `model`, with each tensor scaled to its entry in `norms`."""
        updates = (np.subtract(model[name], start[name], dtype=np.float64).ravel() for name in self.trainable)
        return np.concatenate([with_norm(update, norm) for update, norm in zip(updates, norms, strict=True)])
