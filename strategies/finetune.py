"""Finetune, the control: recovery alone."""

from iff_fcu_app.core.weights import Weights
from strategies.method import Method


class Finetune(Method):
    def forget(self, weights: Weights) -> Weights:
        return weights
