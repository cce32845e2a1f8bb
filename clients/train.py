"""Ordinary local training."""

import json
from itertools import islice

import torch
from flwr.common import NDArrays

from clients.site import SiteClient
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.training import adam, class_weights, train


class TrainClient(SiteClient):
    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        settings, data = self.settings.train, self.site.train
        model = self.load(parameters)
        # Scoring the incoming model here saves an exchange in every round.
        validation = self.confusion(model, self.site.splits["validation"])
        batches = self.batcher.shuffled(data.images, settings.augment, self.seeded(config))
        loss = train(
            model,
            (
                (images, torch.from_numpy(data.labels[rows]))
                for images, rows in islice(batches, settings.local_steps)
            ),
            adam(model, settings, float(config["learning-rate"])),
            class_weights(data.labels, len(self.site.classes), settings.class_weight_power),
            self.device,
        )
        return self.dump(model), len(data), {"loss": loss, "validation": json.dumps(validation)}
