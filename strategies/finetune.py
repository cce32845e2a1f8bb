"""Finetune, a control that shows what the recovery achieves by itself."""

from collections.abc import Collection
from typing import ClassVar

from iff_fcu_app.core.weights import Weights
from strategies.method import EVERY_TASK, Method


class Finetune(Method):
    """Runs the recovery, with no unlearning step before it."""

    needs: ClassVar[Collection[str]] = ()
    tasks = EVERY_TASK
    in_turn = False
    settings_read = ("recover.",)
    _is_one_round = False

    def forget(self, weights: Weights) -> Weights:
        """Return `weights` unchanged."""
        return weights
