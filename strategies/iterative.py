"""The base class of methods whose own step has several rounds."""

from abc import abstractmethod

from iff_fcu_app.core.weights import Weights
from strategies.method import Method


class IterativeMethod(Method):
    """A method that forgets in rounds. Each round is logged, and an interrupted job resumes after the last.

    A subclass defines `forget_rounds` and `forget_round`, in place of `forget`. Everything else is as in
    `Method`.

    Example:
        class Ascent(IterativeMethod):
            client = AscentClient
            forget_rounds = 5

            def forget_round(self, weights, number):
                return self.fit(weights, [self.leaving], learning_rate=0.01 / number)[self.leaving]
    """

    _is_one_round = False
    _rounds_done = 0  # for the current leaving site

    @property
    @abstractmethod
    def forget_rounds(self) -> int:
        """The number of rounds for each leaving site. It is read before each round, so it may change."""

    @abstractmethod
    def forget_round(self, weights: Weights, number: int) -> Weights:
        """Return `weights` after round `number` for the site `self.leaving`. The first round is 1."""

    def forget(self, weights: Weights) -> Weights:
        """Return `weights` after all the rounds that are still to come."""
        self._report(self._rounds_done, self.forget_rounds)
        while self._rounds_done < self.forget_rounds:
            weights = self._result_of(
                "forget_round", self.forget_round(weights, self._rounds_done + 1), weights
            )
            self._rounds_done += 1
            self._end_forget_round(weights, save=True)
            self._report(self._rounds_done, self.forget_rounds)
        self._rounds_done = 0
        return weights
