"""Retraining, which is the exact removal that the other methods are measured against."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.weights import Weights
from strategies.fedavg import FedAvg
from strategies.method import EVERY_TASK, Method
from strategies.method_context import MethodContext
from strategies.training_plan import Phase, TrainingPlan
from strategies.transport.federation import Federation


class Retrain(Method):
    """Repeats the whole training without the leaving sites, from the same initial weights and seed.

    Sites and images that came later join at the round at which they did.
    """

    needs: ClassVar[Collection[str]] = ()
    tasks = EVERY_TASK
    in_turn = False
    replaces_weights = True
    exact = True
    suits_frozen_backbone = True
    automatic_recovery = False
    recalibrates = False  # the initial statistics owe nothing to any site
    _is_one_round = False
    _replays_phases = True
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
        # Each phase has the images of its time, which no other user of `federation` must see.
        plan = super().recovery_plan(federation.with_settings(federation.settings), settings, context)
        plan.federation.sites = federation.sites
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

    def _run_round(
        self, number: int, rounds: int, weights: Weights
    ) -> tuple[Weights, dict[str, Any], list[str]]:
        """Run a round with the sites and the images that its phase had. If none of them is left, skip it."""
        if self._replays_phases:
            self._federation.phase = self._plan.phase_number(number)
        present = [site for site in self._plan.sites if self._federation.train_size(site)]
        if not present:
            if self._sums:
                unchanged = dict.fromkeys(self._all_sites, weights)
                self._sums.keep(
                    number, rounds, weights, unchanged, dict.fromkeys(unchanged, 0), self._trainable
                )
            return weights, {}, []
        self._present = present
        return super()._run_round(number, rounds, weights)

    def _sampled(self, number: int) -> Sequence[str]:
        with self._training._only_sites(self._present):
            return super()._sampled(number)

    def _conclude(self, weights: Weights) -> Weights:
        self._federation.phase = None
        return super()._conclude(weights)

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
