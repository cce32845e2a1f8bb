"""UPGA (Halimi et al., 2022): projected gradient ascent at the leaving site."""

from statistics import fmean

import numpy as np
from pydantic import Field

from iff_fcu_app.core.config import Rate, Section
from iff_fcu_app.core.messages import Scalars, to_record
from iff_fcu_app.core.weights import Weights
from strategies.method import Method

RANDOM_MODELS = 10


class Upga(Method):
    needs = ("history", "first-request", "leaving-site")
    settings_read = ("recover.",)

    class Options(Section):
        learning_rate: Rate = 0.01
        threshold: float = Field(
            default=2.2, gt=0, le=1e9
        )  # squared distance to gain from the site's last model
        epochs: float = Field(default=5, gt=0, le=10_000)
        radius: float = Field(default=1 / 3, gt=0, le=10)  # as a share of the distance to a random model

    def forget(self, weights: Weights) -> Weights:
        self.report(0, 1)
        own, share = self.history.last_model(self.leaving), self.shares(self.federation.sites)[self.leaving]
        reference = (self.vector(weights) - share * self.vector(own)) / (1 - share)
        randoms = (self.vector(self.random_weights(n)) for n in range(RANDOM_MODELS))
        radius = self.options.radius * fmean(np.linalg.norm(reference - each) for each in randoms)
        task: Scalars = {
            "learning-rate": self.options.learning_rate,
            "steps": self.steps_in(self.options.epochs),
        }
        call = self.message(
            self.leaving,
            "train",
            "clients.upga:AscentClient",
            self.seed("unlearn", self.leaving) | task | {"radius": radius},
            model=to_record(self.with_vector(weights, reference)),
            own=to_record(own),
        )
        replies = self.federation.exchange([call], weights)
        self.details |= {"radius": radius, "steps": float(replies[self.leaving].metrics["steps"])}
        self.report(1, 1)
        return replies[self.leaving].weights
