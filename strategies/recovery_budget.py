"""How long an automatic recovery runs, and at which rate. docs/unlearning.md gives the rule."""

import math

from iff_fcu_app.core.config import TrainSettings

BUDGET = 0.1  # of Retrain's compute, for a whole request that needs no second phase
FORWARD = 1 / 3  # of a training step's compute
TOLERANCE = 4  # points of validation macro-F1
RECALIBRATION_BATCHES = 2


def first_phase_size(
    train: TrainSettings, sites: int, validation_images: int, spent: float
) -> tuple[int, int]:
    """Return the rounds, and the local steps in each, that the budget leaves for recovery's first phase.

    Args:
        train: The run's training settings, which give Retrain's compute.
        sites: The number of remaining sites.
        validation_images: The number of their validation images, which every round scores.
        spent: The compute that the method has used already, in training steps.
    """
    check = FORWARD * validation_images / train.batch_size  # in each round, and after the last
    left = BUDGET * train.rounds * train.local_steps * sites - spent - check
    rounds = max(1, round(left / (sites * train.local_steps + check)))
    steps = math.floor((left / rounds - check) / sites)
    fewest_steps = math.ceil(train.local_steps / 4)
    return rounds, min(max(steps, fewest_steps), train.local_steps)


def gentle_rate(rounds: int) -> float:
    """Return the factor on the training's rate for a gentle phase of `rounds` rounds.

    A short phase gets a lower one, since it has no later rounds in which to settle.
    """
    return min(0.3, 0.1 * rounds)
