"""Scores a model on a simulation's central test set."""

import json

from flwr.common import NDArrays

from clients.site import SiteClient
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.data.public import central_test_set


class CentralTestClient(SiteClient):
    """Lends a simulated site's worker to the test images that belong to no site."""

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """Return a loss of 0, the number of images, and the `test` stats of `parameters`."""
        kept = self.site.kept
        if "central" not in kept:
            kept["central"] = central_test_set(self.settings, self.site_registry)
        stats = self.stats(self.load(parameters), kept["central"])
        return 0.0, len(kept["central"]), {"test": json.dumps(stats.tolist())}
