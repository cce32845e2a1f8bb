"""FFMU's training (Che et al., 2023), in an approximate form. It claims no certificate."""

from collections.abc import Mapping
from statistics import fmean

import numpy as np
from pydantic import Field

from iff_fcu_app.core.config import Section
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.ml.unlearning.quantiser import dead_zone
from strategies.fedavg import FedAvg


class Ffmu(FedAvg):
    """Trains on gradients that are quantised to -1, 0 or +1, both at the sites and at the server."""

    client = "clients.ffmu:QuantisedClient"

    class Options(Section):
        """The settings under `options.ffmu`.

        Attributes:
            sigma: The standard deviation of the Gaussian noise that the quantiser assumes.
            threshold: The size of noisy gradient up to which the quantiser gives 0.
            step: The size of the server's step, as a share of the farthest that a site can move a parameter
                in one round.
        """

        sigma: float = Field(default=0.1, gt=0, le=1000)
        threshold: float = Field(default=0.01, ge=0, le=1000)
        step: float = Field(default=0.25, gt=0, le=1000)

    def aggregate(self, weights: Weights, models: Mapping[str, Weights]) -> Weights:
        """Return `weights` after a step against the quantised mean gradient of the sites' `models`."""
        start = self.vector(weights)
        # The farthest that a site can move a parameter in this round, on average.
        longest_path = self._rate * fmean(map(self._steps_at, models))
        all_paths = len(models) * longest_path
        gradient = sum(start - self.vector(model) for model in models.values()) / all_paths
        largest_zeroed = dead_zone(self.options.sigma, self.options.threshold)
        quantised = np.sign(gradient) * (np.abs(gradient) > largest_zeroed)
        step_size = self.options.step * longest_path
        return self.with_vector(self.average(models), start - step_size * quantised)
