"""UPGA (Halimi et al., 2022): projected gradient ascent at the leaving site."""

from statistics import fmean

import numpy as np
from pydantic import Field

from iff_fcu_app.core.config import Rate, Section
from iff_fcu_app.core.messages import Scalars, to_record
from iff_fcu_app.core.weights import Weights
from strategies.method import Method

ASCENT_CLIENT = "clients.upga:AscentClient"
RANDOM_MODELS = 10  # the number of random models whose mean distance gives the ball's radius


class Upga(Method):
    """Has the leaving site ascend its loss, within a ball around a reference model.

    The reference model is the current one, with the site's last local model taken out of the average.
    """

    needs = ("history", "first-request", "leaving-site")
    settings_read = ("recover.",)

    class Options(Section):
        """The settings under `options.upga`.

        Attributes:
            learning_rate: The learning rate of the ascent.
            threshold: The ascent stops once the squared distance from the site's last local model has grown
                by this much.
            epochs: The most passes that the ascent makes over the site's training images.
            radius: The ball's radius, as a share of the mean distance from the reference to a random model.
        """

        learning_rate: Rate = 0.01
        threshold: float = Field(default=2.2, gt=0, le=1e9)
        epochs: float = Field(default=5, gt=0, le=10_000)
        radius: float = Field(default=1 / 3, gt=0, le=10)

    def forget(self, weights: Weights) -> Weights:
        """Derive the reference model from `weights`, and return the leaving site's ascent from there."""
        self._report(0, 1)
        last_local_model = self.history.last_model(self.leaving)
        share = self.shares(self._federation.sites)[self.leaving]
        reference = (self.vector(weights) - share * self.vector(last_local_model)) / (1 - share)
        random_models = (self.vector(self.random_weights(number)) for number in range(RANDOM_MODELS))
        radius = self.options.radius * fmean(np.linalg.norm(reference - model) for model in random_models)
        task: Scalars = {
            "learning-rate": self.options.learning_rate,
            "steps": self.steps_in(self.options.epochs),
        }
        call = self._message(
            self.leaving,
            "train",
            ASCENT_CLIENT,
            self._seed("unlearn", self.leaving) | task | {"radius": radius},
            model=to_record(self.with_vector(weights, reference)),
            own=to_record(last_local_model),
        )
        reply = self._federation.exchange([call], weights)[self.leaving]
        self._details |= {"radius": radius, "steps": float(reply.metrics["steps"])}
        self._report(1, 1)
        return reply.weights
