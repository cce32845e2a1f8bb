"""NoT (Khalil et al., 2025): federated unlearning by weight negation."""

from pydantic import Field

from iff_fcu_app.core.config import Section
from iff_fcu_app.core.weights import Weights
from strategies.method import Method


class NoT(Method):
    """Negates the weights of the model's first layers, and leaves the rest to the recovery."""

    needs = ("recovery",)  # negation is its own inverse, so by itself it forgets nothing
    in_turn = False
    replaces_weights = True
    settings_read = ("recover.",)

    class Options(Section):
        """The settings under `options.not`.

        Attributes:
            layers: The number of convolutional or linear layers to negate, in the order in which they run.
        """

        layers: int = Field(default=1, ge=1, le=10_000)

    def forget(self, weights: Weights) -> Weights:
        """Return `weights` with the first layers' kernels negated. Biases keep their sign."""
        from iff_fcu_app.ml.models import kernel_names

        negated = dict(weights)
        for names in kernel_names(self._spec)[: self.options.layers]:
            for name in names:  # a tied kernel has several names
                negated[name] = -weights[name]
        return negated
