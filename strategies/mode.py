"""MoDe (Zhao et al., 2023): drift towards a model that never saw the site, and let that model guide it."""

from pydantic import Field

from iff_fcu_app.core.config import Section, Share
from iff_fcu_app.core.weights import Weights
from strategies.method import Method


class MoDe(Method):
    needs = ("leaving-site",)
    replaces_weights = True
    settings_read = ("recover.",)

    class Options(Section):
        momentum: Share = 0.95
        degradation_rounds: int = Field(default=6, ge=1, le=10_000)
        guidance_rounds: int = Field(default=10, ge=1, le=10_000)
        leaving_rate: float = Field(default=1, gt=0, le=1000)  # both times the training's
        remaining_rate: float = Field(default=0.005, gt=0, le=1000)

    def forget(self, weights: Weights) -> Weights:
        options, rate = self.options, self.settings.train.learning_rate
        degraded = self.random_weights(0)
        for done in range(options.guidance_rounds):
            self.report(done, options.guidance_rounds)
            if done < options.degradation_rounds:
                degraded = self.average(self.fit(degraded, self.sites))
                blend = options.momentum * self.vector(weights) + (1 - options.momentum) * self.vector(
                    degraded
                )
                weights = self.with_vector(weights, blend)
            guided = "clients.mode:GuidedClient"
            calls = self.calls(weights, [self.leaving], guided, options.leaving_rate * rate, teacher=degraded)
            calls += self.calls(weights, self.sites, learning_rate=options.remaining_rate * rate)
            weights = self.average(self.gather(calls, weights))
        self.report(options.guidance_rounds, options.guidance_rounds)
        return weights
