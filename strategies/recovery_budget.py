"""How long an automatic recovery runs. docs/automatic.md gives the rule."""

import math
from dataclasses import dataclass

from iff_fcu_app.core.config import TrainSettings

BUDGET = 0.1  # of Retrain's compute, for a whole request that needs no second leg
FORWARD = 1 / 3  # of a training step's compute
TOLERANCE = 4  # points of validation macro-F1
RECALIBRATION_BATCHES = 2


@dataclass(frozen=True)
class Phase:
    rounds: int
    steps: int  # in each

    @property
    def gentle_rate(self) -> float:
        """Times the training's. A short leg has no later rounds in which to settle."""
        return min(0.3, 0.1 * self.rounds)


def first_phase(train: TrainSettings, sites: int, validation_images: int, spent: float) -> Phase:
    """What the budget leaves after `spent` training steps' worth of compute."""
    check = FORWARD * validation_images / train.batch_size  # in each round, and after the last
    left = BUDGET * train.rounds * train.local_steps * sites - spent - check
    rounds = max(1, round(left / (sites * train.local_steps + check)))
    steps = math.floor((left / rounds - check) / sites)
    return Phase(rounds, min(max(steps, math.ceil(train.local_steps / 4)), train.local_steps))
