"""Scratch, a control: retraining in the rounds of a recovery. A method that does no better is of no use."""

from iff_fcu_app.core.config import Settings
from strategies.method import MethodContext
from strategies.retrain import Retrain
from strategies.transport.federation import Federation


class Scratch(Retrain):
    def __init__(self, federation: Federation, settings: Settings, context: MethodContext) -> None:
        super().__init__(federation, settings, context)
        self.rounds, self.restarts = settings.recovery_rounds, ()
