"""The method `ledger`, which the field calls update subtraction. docs/methods.md gives the formulas."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from iff_fcu_app.core.config import AUTO, OR_AUTO, Section
from iff_fcu_app.core.weights import Vector, Weights, add_scaled
from iff_fcu_app.ml.unlearning.projection import project
from strategies.projected import ProjectedMethod

# The strengths that the search tries, for each form.
STRENGTHS = {"filtered": (2, 8, 32, 128), "plain": (1 / 16, 1 / 4, 1, 4)}


class Ledger(ProjectedMethod):
    """Subtracts the leaving site's summed updates from the weights, and needs nothing from that site."""

    needs = ("history", "trained-weights")
    settings_read = ("unlearn.drift", "recover.")

    class Options(Section):
        """The settings under `options.ledger`.

        Attributes:
            form: With `filtered`, the sum goes through the null-space projection. With `plain`, all of it is
                subtracted, and the site's share of all sites' updates is added back.
            strength: The factor on the change, or `auto` to have the search choose it.
        """

        form: Literal["filtered", "plain"] = "filtered"
        strength: Annotated[Annotated[float, Field(ge=0, le=10_000)] | Literal["auto"], OR_AUTO] = AUTO

    @property
    def gentle_recovery(self) -> bool:
        """Always true, because the subtraction is meant to leave the remaining sites' answers intact."""
        return True

    def forget(self, weights: Weights) -> Weights:
        """Return `weights` minus a multiple of the leaving site's summed updates."""
        self.report(0, 1)
        change = self._change(weights)
        strength = self.options.strength
        if strength == AUTO:
            strength = self.search(weights, change, STRENGTHS[self.options.form])
        self.details["strength"] = strength
        self.report(1, 1)
        return add_scaled(weights, change, strength)

    def _change(self, weights: Weights) -> Weights:
        """Return what the chosen form adds to `weights` at a strength of 1."""
        summed_update = self.history.summed_update(self.leaving)
        if self.options.form == "filtered":
            projections = self.projections(weights)
            return {name: -project(summed_update[name], matrix) for name, matrix in projections.items()}
        return self.with_vector(summed_update, self._fair_share() - self.vector(summed_update))

    def _fair_share(self) -> Vector:
        """Return the sum of all sites' updates, times the leaving site's share of the average.

        Adding this back makes up for the training that the remaining sites would otherwise lose.
        """
        leaving_sites = self.settings.leaving
        already_removed = leaving_sites[: leaving_sites.index(self.leaving)]  # earlier in this request
        sizes = {site: size for site, size in self._context.sizes.items() if site not in already_removed}
        if self.settings.train.weighting == "equal":
            sizes = dict.fromkeys(sizes, 1)
        total = np.sum([self.vector(self.history.summed_update(site)) for site in sizes], axis=0)
        share: Vector = total * sizes[self.leaving] / sum(sizes.values())
        return share
