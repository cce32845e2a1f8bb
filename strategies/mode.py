"""MoDe (Zhao et al., 2023): momentum degradation and memory guidance."""

from pydantic import Field

from iff_fcu_app.core.config import Section, Share
from iff_fcu_app.core.weights import Weights
from strategies.method import Method


class MoDe(Method):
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

    def forget(self, weights: Weights) -> Weights:
        """Return `weights` after the rounds of degradation and guidance."""
        options = self.options
        degradation_model = self.random_weights(0)
        for done in range(options.guidance_rounds):
            self.report(done, options.guidance_rounds)
            if done < options.degradation_rounds:
                degradation_model = self.average(self.fit(degradation_model, self.sites))
                weights = self._degrade(weights, degradation_model)
            weights = self._guide(weights, degradation_model)
        self.report(options.guidance_rounds, options.guidance_rounds)
        return weights

    def _degrade(self, weights: Weights, degradation_model: Weights) -> Weights:
        """Return `weights`, moved a part of the way to `degradation_model`."""
        momentum = self.options.momentum
        blend = momentum * self.vector(weights) + (1 - momentum) * self.vector(degradation_model)
        return self.with_vector(weights, blend)

    def _guide(self, weights: Weights, degradation_model: Weights) -> Weights:
        """Return `weights` after a round in which `degradation_model` labels the leaving site's images."""
        leaving_rate = self.options.leaving_rate * self.settings.train.learning_rate
        remaining_rate = self.options.remaining_rate * self.settings.train.learning_rate
        calls = self.calls(
            weights, [self.leaving], learning_rate=leaving_rate, teacher=degradation_model, relabel=True
        )
        calls += self.calls(weights, self.sites, learning_rate=remaining_rate)
        return self.average(self.gather(calls, weights))
