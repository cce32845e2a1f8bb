"""Retrain, the reference: the whole training again, without the site."""

from itertools import accumulate

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.store.checkpoint_folder import Progress
from iff_fcu_app.core.weights import Weights
from strategies.method import Method, MethodContext
from strategies.transport.federation import Federation


class Retrain(Method):
    needs = ()
    in_turn = False

    def __init__(self, federation: Federation, settings: Settings, context: MethodContext) -> None:
        super().__init__(federation, settings, context)
        *restarts, self.rounds = accumulate([settings.train.rounds, *context.further])
        self.restarts, self.learning_rate = restarts, settings.train.learning_rate
        self.phase, self.title = "train", "Retraining"

    def forget(self, weights: Weights) -> Weights:
        return self.initial

    def length(self, weights: Weights, progress: Progress) -> int:
        return self.rounds

    def recalibrate(self, weights: Weights) -> Weights:
        return weights  # the initial statistics owe nothing to any site
