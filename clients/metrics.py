"""Runs the user's own metrics at a site."""

import math

import torch
from flwr.common import NDArrays

from clients.site import SiteClient
from iff_fcu_app.core import registry
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.plugins import explaining_errors
from iff_fcu_app.core.score_names import metric_name


class MetricClient(SiteClient):
    """Gives each function in `compare.metrics` a model's outputs and the true targets, for its value."""

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """Return a loss of 0, the number of images in the `split` of `config`, and the metrics by name.

        A split with fewer than `audit.min-count` images gives none, and a value that is NaN is left out.
        """
        split = self.site.splits[str(config["split"])]
        if len(split) < self.settings.audit.min_count:
            return 0.0, 0, {}
        logits = self.all_outputs(self.load(parameters), split.images)
        values: Scalars = {}
        for name in self.settings.compare.metrics:
            metric = registry.user_object("metric", name, "--metric ")
            with explaining_errors(f"The metric {metric_name(name)}", "It must return one number."):
                value = float(metric(logits.clone(), torch.tensor(split.targets[:])))
            if math.isfinite(value):
                values[metric_name(name)] = value
        return 0.0, len(split), values
