"""FedQUIT (Mora et al., 2024): the leaving site distils from a teacher that denies the true class."""

from pydantic import Field

from iff_fcu_app.core.config import Rate, Section
from iff_fcu_app.core.weights import Weights
from strategies.method import Method


class FedQuit(Method):
    needs = ("leaving-site",)
    settings_read = ("recover.",)

    class Options(Section):
        learning_rate: Rate = 1e-4
        epochs: float = Field(default=1, gt=0, le=10_000)

    def forget(self, weights: Weights) -> Weights:
        self.report(0, 1)
        models = self.fit(
            weights,
            [self.leaving],
            client="clients.fedquit:FedQuitClient",
            learning_rate=self.options.learning_rate,
            steps=self.steps_in(self.options.epochs),
        )
        self.report(1, 1)
        return models[self.leaving]
