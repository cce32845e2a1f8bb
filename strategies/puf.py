"""PUF (Mora et al., 2026): have the leaving site train as usual, and step against its update."""

from typing import Literal

from pydantic import Field

from iff_fcu_app.core.config import Section
from iff_fcu_app.core.weights import Weights
from strategies.method import Method


class Puf(Method):
    needs = ("leaving-site",)
    settings_read = ("recover.",)

    class Options(Section):
        # In regular mode this is the paper's eta_u * p_u, so that it holds for any number of sites.
        rate: float = Field(default=2, ge=0, le=1000)
        mode: Literal["special", "regular"] = "special"

    def forget(self, weights: Weights) -> Weights:
        self.report(0, 1)
        start = self.vector(weights)
        everyone = [site for site in self.federation.sites if site == self.leaving or site in self.sites]
        models = self.fit(weights, everyone if self.options.mode == "regular" else [self.leaving])
        factors = self.shares(everyone) | {self.leaving: -self.options.rate}
        update = sum(factors[site] * (self.vector(model) - start) for site, model in models.items())
        self.report(1, 1)
        return self.with_vector(weights, start + update)
