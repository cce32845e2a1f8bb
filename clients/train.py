"""Ordinary local training."""

import json
from itertools import islice

from flwr.common import NDArrays

from clients.site import SiteClient
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.training import adam, train


class TrainClient(SiteClient):
    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        settings, model = self.settings.train, self.load(parameters)
        # Scoring the incoming model here saves an exchange in every round.
        validation = self.confusion(model, self.site.splits["validation"])
        batches = islice(self.batches(settings.augment, self.seeded(config)), settings.local_steps)
        loss = train(model, batches, adam(model, settings, float(config["learning-rate"])), self.device)
        return self.dump(model), len(self.site.train), {"loss": loss, "validation": json.dumps(validation)}
