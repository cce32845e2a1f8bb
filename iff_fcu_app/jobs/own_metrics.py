"""Has the sites measure a model by the user's own metrics."""

from collections import defaultdict
from statistics import fmean

from iff_fcu_app.core.messages import MODEL, to_record
from iff_fcu_app.core.weights import Weights
from strategies.transport.federation import Federation

METRIC_CLIENT = "clients.metrics:MetricClient"


def measure_metrics(federation: Federation, weights: Weights) -> dict[str, float]:
    """Return each metric in `compare.metrics` for the model `weights`, as the mean over the sites' images.

    Under its own name, a metric is on the remaining sites' test images. Under NAME_forget, it is on the
    removed training images. It is left out if no site can give a value.
    """
    leaving = federation.settings.leaving
    arrays = {MODEL: to_record(weights)}
    calls = [
        federation.message(
            site, "evaluate", METRIC_CLIENT, {"split": "train" if site in leaving else "test"}, arrays
        )
        for site in federation.sites
    ]
    values, sizes = defaultdict(list), defaultdict(list)
    for site, reply in federation.exchange(calls).items():
        for name, value in reply.metrics.items():
            column = f"{name}_forget" if site in leaving else name
            values[column].append(float(value))
            sizes[column].append(reply.examples)
    return {column: fmean(values[column], sizes[column]) for column in sorted(values)}
