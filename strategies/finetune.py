"""Finetune, the control: recovery alone."""

from collections.abc import Collection
from typing import ClassVar

from iff_fcu_app.core.weights import Weights
from strategies.method import Method


class Finetune(Method):
    needs: ClassVar[Collection[str]] = ()
    in_turn = False
    settings_read = ("recover.",)

    def forget(self, weights: Weights) -> Weights:
        return weights
