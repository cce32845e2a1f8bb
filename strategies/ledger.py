"""Ledger: take the site's summed updates out of the weights, with no word from the site."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from iff_fcu_app.core.config import AUTO, OR_AUTO, Section
from iff_fcu_app.core.weights import Vector, Weights, add_scaled
from iff_fcu_app.ml.unlearning.projection import project
from strategies.projected import ProjectedMethod

STRENGTHS = {"filtered": (2, 8, 32, 128), "plain": (1 / 16, 1 / 4, 1, 4)}


class Ledger(ProjectedMethod):
    needs = ("history", "trained-weights")
    settings_read = ("unlearn.drift", "recover.")

    class Options(Section):
        form: Literal["filtered", "plain"] = "filtered"
        strength: Annotated[Annotated[float, Field(ge=0, le=10_000)] | Literal["auto"], OR_AUTO] = AUTO

    @property
    def gentle_recovery(self) -> bool:
        return True

    def forget(self, weights: Weights) -> Weights:
        self.report(0, 1)
        own = self.history.summed_update(self.leaving)
        if self.options.form == "filtered":
            change = {name: -project(own[name], each) for name, each in self.projections(weights).items()}
        else:
            change = self.with_vector(own, self._fair_share() - self.vector(own))
        if (strength := self.options.strength) == AUTO:
            strength = self.search(weights, change, STRENGTHS[self.options.form])
        self.details["strength"] = strength
        self.report(1, 1)
        return add_scaled(weights, change, strength)

    def _fair_share(self) -> Vector:
        """Of all that the sites have taught. Adding it back stands for the training that the others lose."""
        equal = self.settings.train.weighting == "equal"
        gone = self.settings.leaving[: self.settings.leaving.index(self.leaving)]  # earlier in this request
        sizes = {site: 1 if equal else size for site, size in self._context.sizes.items() if site not in gone}
        total = np.sum([self.vector(self.history.summed_update(site)) for site in sizes], axis=0)
        share: Vector = total * sizes[self.leaving] / sum(sizes.values())
        return share
