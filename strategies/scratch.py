"""Scratch, a control. A method that does no better than this control is of no use."""

from collections.abc import Sequence

from iff_fcu_app.core.config import Settings
from strategies.retrain import Retrain
from strategies.training_plan import Phase


class Scratch(Retrain):
    """Retrains from the initial weights, but in only as many rounds as a recovery's budget allows."""

    suits_frozen_backbone = False
    _replays_phases = False
    settings_read = ("recover.rounds",)

    @classmethod
    def planned_phases(cls, settings: Settings, further: Sequence[int]) -> list[Phase]:
        """Train for as many rounds as a recovery's budget allows."""
        return [Phase.of_training(settings, settings.recovery_rounds)]
