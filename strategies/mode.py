"""MoDe (Zhao et al., 2023): momentum degradation and memory guidance."""

from pydantic import Field

from iff_fcu_app.core.config import Section, Share
from iff_fcu_app.core.messages import TEACHER, Scalars
from iff_fcu_app.core.weights import Weights
from strategies.iterative import IterativeMethod


class MoDe(IterativeMethod):
    """Moves the weights towards a degradation model, which the remaining sites train from random weights.

    That model never saw the leaving site. In each guidance round, the leaving site trains on its answers,
    while the remaining sites train on their true labels.
    """

    needs = ("leaving-site",)
    replaces_weights = True
    settings_read = ("recover.",)

    class Options(Section):
        """The settings under `options.mode`.

        Attributes:
            momentum: The share of the weights that each degradation round keeps. A lower value forgets more.
            degradation_rounds: The number of guidance rounds, from the first, that begin with a degradation.
            guidance_rounds: The number of guidance rounds.
            leaving_rate: The leaving site's learning rate, as a multiple of the training's.
            remaining_rate: The remaining sites' learning rate, as a multiple of the training's.
        """

        momentum: Share = 0.95
        degradation_rounds: int = Field(default=6, ge=1, le=10_000)
        guidance_rounds: int = Field(default=10, ge=1, le=10_000)
        leaving_rate: float = Field(default=1, gt=0, le=1000)
        remaining_rate: float = Field(default=0.005, gt=0, le=1000)

    @property
    def forget_rounds(self) -> int:
        """The number of guidance rounds."""
        return int(self.options.guidance_rounds)

    def forget_round(self, weights: Weights, number: int) -> Weights:
        """Return `weights` after guidance round `number`, which may begin with a degradation."""
        if number == 1:
            self._degradation_model = self.random_weights(0)
        remaining = self._sample(f"forget {self.leaving} {number}")
        if number <= self.options.degradation_rounds:
            self._degradation_model = self.average(self.fit(self._degradation_model, remaining))
            weights = self._degrade(weights, self._degradation_model)
        return self._guide(weights, self._degradation_model, remaining)

    def _degrade(self, weights: Weights, degradation_model: Weights) -> Weights:
        """Return `weights`, moved a part of the way to `degradation_model`."""
        momentum = self.options.momentum
        blend = momentum * self.vector(weights) + (1 - momentum) * self.vector(degradation_model)
        return self.with_vector(weights, blend)

    def _guide(self, weights: Weights, degradation_model: Weights, remaining: list[str]) -> Weights:
        """Return `weights` after a round in which `degradation_model` labels the leaving site's images."""
        rate = self.settings.train.learning_rate
        relabelled: Scalars = {"learning-rate": self.options.leaving_rate * rate, "relabel": True}
        calls = self._calls("train", weights, [self.leaving], None, relabelled, {TEACHER: degradation_model})
        calls += self._calls(
            "train", weights, remaining, None, {"learning-rate": self.options.remaining_rate * rate}
        )
        return self.average(self._gather(calls, weights))
