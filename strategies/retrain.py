"""Retraining, which is the exact removal that the other methods are measured against."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import ClassVar

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Result
from iff_fcu_app.core.store.history import UpdateSums
from iff_fcu_app.core.weights import Weights
from strategies.method import Method, MethodContext
from strategies.training_plan import Phase, TrainingPlan
from strategies.transport.federation import Federation


class Retrain(Method):
    """Repeats the whole training without the leaving sites, from the same initial weights and seed."""

    needs: ClassVar[Collection[str]] = ()
    in_turn = False
    replaces_weights = True
    exact = True
    suits_frozen_backbone = True
    automatic_recovery = False
    settings_read: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def planned_phases(cls, settings: Settings, further: Sequence[int]) -> list[Phase]:
        """Repeat the first training, and then each further one."""
        return [Phase.of_training(settings, rounds) for rounds in (settings.train.rounds, *further)]

    @classmethod
    def recovery_plan(
        cls, federation: Federation, settings: Settings, context: MethodContext
    ) -> TrainingPlan:
        """Draw the same batches as the training did."""
        plan = super().recovery_plan(federation, settings, context)
        return replace(plan, title=context.title or "Retraining", seed_label="train")

    def run(
        self, weights: Weights, checkpoint: CheckpointFolder, history: UpdateSums | None = None
    ) -> tuple[Weights, Result]:
        """Run the rounds as every method does or, if the training solves a head, have it do that again."""
        if self.training.solves_head:
            return self.training.run(self.initial, checkpoint)
        return super().run(weights, checkpoint, history)

    def forget(self, weights: Weights) -> Weights:
        """Discard `weights`, and return the initial weights."""
        return self.initial

    def recalibrate(self, weights: Weights) -> Weights:
        """Return `weights` unchanged, because the initial statistics owe nothing to any site."""
        return weights
