"""Retraining, which is the exact removal that the other methods are measured against."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import ClassVar

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.weights import Weights
from strategies.fedavg import FedAvg
from strategies.method import Method
from strategies.method_context import MethodContext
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
    recalibrates = False  # the initial statistics owe nothing to any site
    _is_one_round = False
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

    def forget(self, weights: Weights) -> Weights:
        """Discard `weights`, and return the initial weights."""
        return self.initial

    def _run(self, weights: Weights) -> Weights:
        """Run the rounds as every method does or, if the training solves a head, have it do that again."""
        if not registry.find("strategy", self.settings.train.strategy).solves_head:
            return super()._run(weights)
        return self._solved_by(self._training)

    def _solved_by(self, training: FedAvg) -> Weights:
        """Return the model that a `training` which solves a head makes from the initial weights."""
        training._checkpoint = self._checkpoint
        weights = training._run(self.initial)
        self._progress = training._progress
        return weights

    def _begin_round(self, number: int, weights: Weights) -> float:
        """Begin a round. Each further training had a new Strategy with no state, and so has its repeat."""
        _, number_in_phase = self._plan.locate(number)
        if self._rounds_before != number - number_in_phase:
            self._rounds_before = number - number_in_phase
            vars(self).pop("_training", None)
            self._train_config.clear()
            self._federation.site_states.clear()
        return super()._begin_round(number, weights)

    def _phases_of_training(self) -> Sequence[Phase]:
        if not self._plan.rounds:
            return ()
        phase, _ = self._plan.locate(self._rounds_before + 1)
        return [phase]
