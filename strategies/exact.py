"""The method `exact`, for a run with a frozen backbone. docs/exact.md says why it is exact."""

from dataclasses import replace

from iff_fcu_app.core.weights import Weights
from strategies.retrain import Retrain
from strategies.ridge import Ridge


class Exact(Retrain):
    """Solves the head again from the remaining sites' stored sums, and needs nothing from a leaving site.

    It adds those sums afresh, because a subtraction would leave rounding errors. A site that loses a part
    sends its totals again, because the part's own sums would reveal its features.
    """

    needs = ("frozen-backbone",)

    def _run(self, weights: Weights) -> Weights:
        """Return the model that the remaining data gives. `weights` have no part in it."""
        training = Ridge(replace(self._plan, title="Solving the head"), self.settings)
        training.earlier = self._context.contributions
        return self._solved_by(training)
