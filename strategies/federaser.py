"""FedEraser (Liu et al., 2021): replay a shortened training without the leaving site."""

import math

import numpy as np
from pydantic import Field

from iff_fcu_app.core.config import Section
from iff_fcu_app.core.weights import Vector, Weights, with_norm
from strategies.iterative import IterativeMethod
from strategies.training_plan import scheduled_rate


class FedEraser(IterativeMethod):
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

    @property
    def forget_rounds(self) -> int:
        """The number of the training's rounds that are replayed, with the first."""
        return math.ceil(self.settings.train.rounds / int(self.options.interval))

    def forget_round(self, weights: Weights, number: int) -> Weights:
        """Return the model after the `number`th replayed round. The first takes nothing from `weights`."""
        train = self.settings.train
        original = 1 + (number - 1) * self.options.interval
        norms = self.history.update_norms(original)
        # Only the sites that took part in the original round have an update to calibrate by.
        shares = self.shares([site for site in self.sites if norms[site].any()])
        if number == 1:
            # That round began from weights that hold nothing of any site, so it needs no calibration.
            update = sum(
                share * self.vector(self.history.first_update(site)) for site, share in shares.items()
            )
            return self.with_vector(self.initial, self.vector(self.initial) + update)
        if not shares:
            return weights
        rate = scheduled_rate(train, train.learning_rate, original, train.rounds)
        calls = self._calls("train", weights, shares, None, {"learning-rate": rate}, share=self.options.ratio)
        models = self._gather(calls, weights)
        update = sum(
            share * self._calibrated(models[site], weights, norms[site]) for site, share in shares.items()
        )
        return self.with_vector(self.average(models), self.vector(weights) + update)

    def _calibrated(self, model: Weights, start: Weights, norms: Vector) -> Vector:
        """Return the update from `start` to `model`, with each tensor scaled to its entry in `norms`."""
        updates = (
            np.subtract(model[name], start[name], dtype=np.float64).ravel() for name in self._trainable
        )
        return np.concatenate([with_norm(update, norm) for update, norm in zip(updates, norms, strict=True)])
