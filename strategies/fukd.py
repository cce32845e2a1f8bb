"""FUKD (Wu et al., 2022): federated unlearning with knowledge distillation."""

from pkgutil import resolve_name
from typing import Any

from pydantic import Field

from iff_fcu_app.core.config import Rate, Section
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.weights import Weights
from strategies.method import Method
from strategies.recovery_budget import FORWARD


class Fukd(Method):
    """Subtracts the leaving site's summed updates, and repairs the model by distillation at the server."""

    needs = ("history", "first-request", "public-data")
    settings_read = ("unlearn.public-path", "recover.")

    class Options(Section):
        """The settings under `options.fukd`.

        Attributes:
            epochs: The number of passes over the public images. With 0, there is no distillation.
            temperature: The temperature of the distillation.
            learning_rate: Adam's learning rate in the distillation. By default, the distillation has the
                training's optimiser and rate.
        """

        epochs: int = Field(default=5, ge=0, le=10_000)
        temperature: float = Field(default=3, ge=0.01, le=100)
        learning_rate: Rate | None = None

    def forget(self, weights: Weights) -> Weights:
        """Return the student: `weights` minus the site's updates, and then distilled from `weights`."""
        from iff_fcu_app.ml.unlearning.distillation import distil

        subtracted = self.vector(weights) - self.vector(self.history.summed_update(self.leaving))
        student = self.with_vector(weights, subtracted)
        if not self.options.epochs:
            return student
        self._report(0, 1)
        images = self.public_images()
        self._federation.count_compute(self.options.epochs * len(images) * (1 + FORWARD))  # with the teacher
        student = distil(
            student,
            weights,
            images,
            self._spec,
            self.settings,
            epochs=self.options.epochs,
            temperature=self.options.temperature,
            optimiser=self._optimiser,
            seed=derive_seed(self.settings.seed, self._plan.seed_label, "distil"),
        )
        self._report(1, 1)
        return student

    def _optimiser(self, model: Any) -> Any:
        """Return the distillation's optimiser for `model`. The training's rate suits no other kind."""
        from iff_fcu_app.ml.training import adam

        if self.options.learning_rate:
            return adam(model, self.settings.train, self.options.learning_rate)
        training = self._new_training(phases=())
        client_class: Any = (
            resolve_name(training.client) if isinstance(training.client, str) else training.client
        )
        client = client_class.without_site(self.settings, training.options.model_dump(mode="json"))
        return client.optimiser(model, self.settings.train.learning_rate)
