"""NoT (Khalil et al., 2025): negate the first layer's weights, and recover."""

from pydantic import Field

from iff_fcu_app.core.config import Section
from iff_fcu_app.core.weights import Weights
from strategies.method import Method


class NoT(Method):
    needs = ("recovery",)  # negation is its own inverse, so by itself it forgets nothing
    in_turn = False
    replaces_weights = True
    settings_read = ("recover.",)

    class Options(Section):
        layers: int = Field(default=1, ge=1, le=10_000)

    def forget(self, weights: Weights) -> Weights:
        from iff_fcu_app.ml.models import kernel_names

        first = kernel_names(self.spec)[: self.options.layers]
        return weights | {name: -weights[name] for names in first for name in names}
