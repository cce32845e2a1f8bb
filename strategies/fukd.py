"""FUKD (Wu et al., 2022): subtract the site's summed updates, and mend the model by distillation."""

from pydantic import Field

from iff_fcu_app.core.config import Rate, Section
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.weights import Weights
from strategies.method import Method


class Fukd(Method):
    needs = ("history", "first-request", "public-data")
    settings_read = ("unlearn.public-path", "recover.")

    class Options(Section):
        epochs: int = Field(default=5, ge=0, le=10_000)
        temperature: float = Field(default=3, ge=0.01, le=100)
        learning_rate: Rate | None = None  # the training's

    def forget(self, weights: Weights) -> Weights:
        from iff_fcu_app.ml.unlearning.distillation import distil

        subtracted = self.vector(weights) - self.vector(self.history.summed_update(self.leaving))
        student = self.with_vector(weights, subtracted)
        if not self.options.epochs:
            return student
        self.report(0, 1)
        student = distil(
            student,
            weights,
            self.public_images(),
            self.spec,
            self.settings,
            epochs=self.options.epochs,
            temperature=self.options.temperature,
            learning_rate=self.options.learning_rate or self.settings.train.learning_rate,
            seed=derive_seed(self.settings.seed, self.training_plan.seed_label, "distil"),
        )
        self.report(1, 1)
        return student
