"""PUF (Mora et al., 2026): federated unlearning by negated pseudo-gradients."""

from typing import Literal

from pydantic import Field

from iff_fcu_app.core.config import Section
from iff_fcu_app.core.weights import Weights
from strategies.method import Method


class Puf(Method):
    """Has the leaving site train for one ordinary round, and steps against that site's update."""

    needs = ("leaving-site",)
    settings_read = ("recover.",)

    class Options(Section):
        """The settings under `options.puf`.

        Attributes:
            rate: The multiple of the leaving site's update that is subtracted. In the regular mode it stands
                for the paper's eta_u * p_u, so that one value holds for any number of sites.
            mode: With `special`, only the leaving site trains. With `regular`, the remaining sites train too,
                and their updates are added as usual.
        """

        rate: float = Field(default=2, ge=0, le=1000)
        mode: Literal["special", "regular"] = "special"

    def forget(self, weights: Weights) -> Weights:
        """Return `weights` after one round in which the leaving site's update counts negatively."""
        self._report(0, 1)
        start = self.vector(weights)
        remaining = self._sample(f"forget {self.leaving}")
        all_sites = [site for site in self._federation.sites if site == self.leaving or site in remaining]
        models = self.fit(weights, all_sites if self.options.mode == "regular" else [self.leaving])
        factors = self.shares(all_sites) | {self.leaving: -self.options.rate}
        update = sum(factors[site] * (self.vector(model) - start) for site, model in models.items())
        self._report(1, 1)
        return self.with_vector(weights, start + update)
