"""A remaining site's side of the recalibration that follows a method's own step."""

from itertools import islice

import torch
from flwr.common import NDArrays
from torch import nn

from clients.site import SiteClient
from iff_fcu_app.core.messages import Scalars


class RecalibrateClient(SiteClient):
    """Estimates BatchNorm's statistics afresh, from this site's images alone."""

    @torch.no_grad()
    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        """Return the model with new statistics, the number of training images, and no metrics.

        Args:
            parameters: The model. Its trainable parameters do not change.
            config: Has the `seed`, and the number of batches as `steps`.
        """
        model = self.load(parameters).train()
        norms = [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
        for norm in norms:
            norm.reset_running_stats()
        steps = int(config["steps"]) if norms else 0
        batches = islice(self.batches((), self.seeded(config)), steps)
        for count, (images, _) in enumerate(batches, 1):
            for norm in norms:
                # This gives the plain mean. So does a momentum of None, but that waits for the GPU.
                norm.momentum = 1 / count
            self.device.logits(model, images)
        return self.dump(model), len(self.site.train), {}
