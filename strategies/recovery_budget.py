"""How long an automatic recovery runs, and at which rate. docs/unlearning.md gives the rule."""

import math

from iff_fcu_app.core.config import TrainSettings

BUDGET = 0.1  # the share of retraining's compute that a whole request may use, if it needs no second phase
FORWARD = 1 / 3  # the compute of a forward pass, as a share of a training step's
TOLERANCE = 4  # the points of validation macro-F1 that the model may lose without a second phase
RECALIBRATION_BATCHES = 2  # the most batches from which a site estimates BatchNorm's statistics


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
    # The sites validate the model in each round, and once more after the last.
    validation_cost = FORWARD * validation_images / train.batch_size
    budget_left = BUDGET * train.rounds * train.local_steps * sites - spent - validation_cost
    rounds = max(1, round(budget_left / (sites * train.local_steps + validation_cost)))
    steps = math.floor((budget_left / rounds - validation_cost) / sites)
    fewest_steps = math.ceil(train.local_steps / 4)
    return rounds, min(max(steps, fewest_steps), train.local_steps)


def gentle_rate(rounds: int) -> float:
    """Return the factor on the training's rate for a gentle phase of `rounds` rounds.

    A short phase gets a lower one, since it has no later rounds in which to settle.
    """
    return min(0.3, 0.1 * rounds)
