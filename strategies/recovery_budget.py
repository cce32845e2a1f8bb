"""The phases of an automatic recovery, and when it may stop. docs/unlearning.md gives the rule."""

import math
from collections.abc import Mapping

from iff_fcu_app.core.config import TrainSettings

# The shares of retraining's compute that a whole request has used at the end of each phase.
# None ends sooner: a validation score is too noisy to allow it, and a negative imprint needs time to fade.
PHASE_ENDS = (0.25, 0.5, 0.75, 1)
GENTLE_PHASE_END = 0.1  # a method that leaves the model nearly whole has this phase first
BUDGET, BUDGET_OF_LARGE_SITE = 0.25, 0.5
LARGE_SITE = 1 / 3  # as a share of the training images
# The points of the validation score that may stay lost: while budget is left, and once it is used up.
EARLY_TOLERANCE, TOLERANCE = 0.5, 3
FORWARD = 1 / 3  # the compute of a forward pass, as a share of a training step's
RECALIBRATION_BATCHES = 4  # the most batches from which a site estimates BatchNorm's statistics


def phase_ends(retraining_rounds: int, gentle: bool) -> dict[int, float]:
    """Return the last round of each phase, with the share of retraining's compute that is used by then.

    Args:
        retraining_rounds: The rounds that retraining would take.
        gentle: Whether the method leaves the model nearly whole.
    """
    shares = (GENTLE_PHASE_END, *PHASE_ENDS) if gentle else PHASE_ENDS
    # In a short training, several shares fall into one round. The largest of them stands.
    return {max(1, math.floor(share * retraining_rounds)): share for share in shares}


def phase_sizes(
    train: TrainSettings, ends: Mapping[int, float], sites: int, spent: float, check: float
) -> list[tuple[int, int]]:
    """Return the rounds of each phase, and the local steps in each of those rounds.

    Args:
        train: The run's training settings.
        ends: What `phase_ends` has returned.
        sites: The number of remaining sites.
        spent: The compute that the method has used already, in training steps.
        check: The compute of the scoring at the end of a phase.
    """
    retraining = max(ends) * train.local_steps * sites
    fewest_steps = math.ceil(train.local_steps / 4)
    sizes = []
    rounds_so_far = 0
    for end, share in ends.items():
        rounds = end - rounds_so_far
        affordable = math.floor((share * retraining - spent - check) / (rounds * sites))
        steps = min(max(affordable, fewest_steps), train.local_steps)
        sizes.append((rounds, steps))
        spent += rounds * steps * sites + check
        rounds_so_far = end
    return sizes


def budget(leaving_share: float) -> float:
    """Return the share of retraining's compute for a request that takes out `leaving_share` of the images."""
    return BUDGET_OF_LARGE_SITE if leaving_share > LARGE_SITE else BUDGET


def gentle_rate(rounds: int) -> float:
    """Return the factor on the training's rate for a gentle phase of `rounds` rounds.

    A short phase gets a lower one, since it has no later rounds in which to settle.
    """
    return min(0.3, 0.1 * rounds)
