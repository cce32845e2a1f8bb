"""FFMU's training (Che et al., 2023), in an approximate form. It claims no certificate."""

from collections.abc import Iterable, Mapping

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from pydantic import Field

from iff_fcu_app.core.config import Section
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.ml.unlearning.quantiser import dead_zone
from strategies.fedavg import FedAvg


class Ffmu(FedAvg):
    client = "clients.ffmu:QuantisedClient"

    class Options(Section):
        sigma: float = Field(default=0.1, gt=0, le=1000)
        threshold: float = Field(default=0.01, ge=0, le=1000)
        step: float = Field(default=0.25, gt=0, le=1000)  # the server's, as a share of a site's longest path

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        phase, _ = self.training_plan.locate(server_round)
        self._path = self.rate_in(server_round) * phase.local_steps
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate(self, weights: Weights, models: Mapping[str, Weights]) -> Weights:
        start = self.vector(weights)
        gradient = sum(start - self.vector(model) for model in models.values()) / (len(models) * self._path)
        quantised = np.sign(gradient) * (
            np.abs(gradient) > dead_zone(self.options.sigma, self.options.threshold)
        )
        return self.with_vector(self.average(models), start - self.options.step * self._path * quantised)
