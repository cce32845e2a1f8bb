"""Estimates BatchNorm's statistics afresh, from this site's images alone."""

from itertools import islice

import torch
from flwr.common import NDArrays
from torch import nn

from clients.site import SiteClient
from iff_fcu_app.core.messages import Scalars


class RecalibrateClient(SiteClient):
    @torch.no_grad()
    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        model = self.load(parameters).train()
        norms = [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
        for norm in norms:
            norm.reset_running_stats()
        batches = islice(self.batches((), self.seeded(config)), int(config["steps"]) if norms else 0)
        for count, (images, _) in enumerate(batches, 1):
            for norm in norms:
                norm.momentum = 1 / count  # a plain mean, as with None, which waits for the GPU
            self.device.logits(model, images)
        return self.dump(model), len(self.site.train), {}
