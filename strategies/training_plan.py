"""What a Strategy is built from: which sites train, for how many rounds, and at which learning rate."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from iff_fcu_app.core.config import Settings, TrainSettings
from iff_fcu_app.core.store.ridge_sums import RidgeSums
from strategies.transport.federation import Federation


@dataclass(frozen=True)
class Phase:
    """Rounds that share one pass of the learning rate's schedule.

    Attributes:
        rounds: The number of rounds.
        local_steps: The steps that each site takes in a round. With `train.local-epochs`, only its ratio to
            `train.local-steps` counts, as the share of those epochs.
        learning_rate: The rate of the first round. `train.schedule` decides how it falls.
        decays_late: Whether the rate stays until the last rounds instead, whatever `train.schedule` is.
    """

    rounds: int
    local_steps: int
    learning_rate: float
    decays_late: bool = False

    @classmethod
    def of_training(cls, settings: Settings, rounds: int) -> "Phase":
        """Return a phase of `rounds` rounds, with the training's local steps and rate from `settings`."""
        return cls(rounds, settings.train.local_steps, settings.train.learning_rate)


@dataclass(frozen=True)
class TrainingPlan:
    """The federated rounds that a Strategy is to run.

    Attributes:
        federation: The way to the sites.
        sites: The names of the sites that train, if they have training images. The federation's other sites
            only score the result.
        phases: The phases, in order.
        title: What the progress display calls these rounds.
        seed_label: Keeps the randomness of these rounds apart from that of a run's other rounds.
        earlier_rounds: The rounds with the same label that came before. Seeds count on from there.
        quorum: The fewest sites that a round can go on with, or 0 if it needs them all.
        ridge_sums: With a frozen backbone, where the sites' sums are kept, if they are to be.
    """

    federation: Federation
    sites: Sequence[str]
    phases: Sequence[Phase]
    title: str = "Training"
    seed_label: str = "train"
    earlier_rounds: int = 0
    quorum: int = 0
    ridge_sums: RidgeSums | None = None

    @cached_property
    def only_scoring(self) -> list[str]:
        """Those of the `sites` that have no training image, and so only validate and test."""
        records = self.federation.sites
        return [site for site in self.sites if site in records and not records[site].train_size]

    @property
    def rounds(self) -> int:
        """The rounds of all phases together."""
        return sum(phase.rounds for phase in self.phases)

    def phase_number(self, number: int) -> int:
        """Return the position, from 0, of the phase that has round `number`."""
        return bisect_left(list(accumulate(phase.rounds for phase in self.phases)), number)

    def locate(self, number: int) -> tuple[Phase, int]:
        """Return the phase of round `number`, and that round's number within it. Both count from 1."""
        for phase in self.phases:
            if number <= phase.rounds:
                return phase, number
            number -= phase.rounds
        raise ValueError(f"The plan has only {self.rounds} rounds.")


def sampled_count(train: TrainSettings, sites: int) -> int:
    """Return how many of a number of `sites` take part in a round under the settings `train`."""
    return max(1, math.floor(train.fraction * sites + 0.5))


def scheduled_rate(train: TrainSettings, rate: float, number: int, rounds: int) -> float:
    """Return a round's learning rate under `train.schedule`.

    Args:
        train: The training's settings.
        rate: The learning rate of the phase's first round.
        number: The round's number within the phase, counted from 1.
        rounds: The number of rounds in the phase.
    """
    if train.schedule == "constant":
        return rate
    if train.schedule == "step":
        return rate * train.step_factor ** ((number - 1) // train.step_rounds)
    return rate * ((1 + math.cos(math.pi * (number - 1) / rounds)) / 2)


def late_decay(number: int, rounds: int) -> float:
    """Return the factor on the rate in round `number` of `rounds`, which falls linearly in the last 40%.

    A short phase learns more under this schedule than under a cosine, whose rate falls from the start.
    """
    return min(1, (rounds - number + 1) / (0.4 * rounds + 1))
