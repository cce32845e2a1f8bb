"""Estimates BatchNorm's statistics afresh, from this site's images alone."""

from itertools import islice

from flwr.common import NDArrays
from torch.optim.swa_utils import update_bn

from clients.site import SiteClient
from iff_fcu_app.core.messages import Scalars


class RecalibrateClient(SiteClient):
    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        model = self.load(parameters)
        batches = self.batches((), self.seeded(config))
        with self.device.autocast():
            update_bn(islice(batches, int(config["steps"])), model)
        return self.dump(model), len(self.site.train), {}
