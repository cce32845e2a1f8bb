"""FedQUIT (Mora et al., 2024): the leaving site distils from a teacher that rejects the true class."""

from pydantic import Field

from iff_fcu_app.core.config import Rate, Section
from iff_fcu_app.core.weights import Weights
from strategies.method import Method


class FedQuit(Method):
    """Has the leaving site train once with `clients.fedquit.FedQuitClient`, and takes that site's model."""

    needs = ("leaving-site",)
    settings_read = ("recover.",)

    class Options(Section):
        """The settings under `options.fedquit`.

        Attributes:
            learning_rate: Adam's learning rate at the leaving site.
            epochs: The number of passes over that site's training images.
        """

        learning_rate: Rate = 1e-4
        epochs: float = Field(default=1, gt=0, le=10_000)

    def forget(self, weights: Weights) -> Weights:
        """Return the leaving site's model after its distillation from `weights`."""
        self._report(0, 1)
        models = self.fit(
            weights,
            [self.leaving],
            client="clients.fedquit:FedQuitClient",
            learning_rate=self.options.learning_rate,
            steps=self.steps_in(self.options.epochs),
        )
        self._report(1, 1)
        return models[self.leaving]
