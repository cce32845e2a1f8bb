"""The drift: the KL divergence between a model's answers before and after a change."""

import json
from collections.abc import Sequence

import numpy as np

from iff_fcu_app.core.errors import DivergedError, abridged
from iff_fcu_app.core.messages import Scalars, to_record
from iff_fcu_app.core.weights import Weights
from strategies.method import Method
from strategies.recovery_budget import FORWARD

DRIFT_CLIENT = "clients.projection:DriftClient"
BATCHES = 2  # the number of batches that a site uses for each measurement


def measure_drifts(
    method: Method, weights: Weights, change: Weights, strengths: Sequence[float], sites: Sequence[str]
) -> list[float]:
    """Return the drift at each strength of a change, as the unweighted mean over some sites.

    Args:
        method: The method that asks, and whose budget pays.
        weights: The model before the change.
        change: What is added to the model at a strength of 1.
        strengths: The factors on the change, in rising order.
        sites: The sites that measure the drift on their training images.

    Raises:
        DivergedError: At some site, even the first strength gives answers that are not finite.
    """
    arrays = {"model": to_record(weights), "change": to_record(change)}
    config: Scalars = {"steps": BATCHES, "strengths": json.dumps(strengths)}
    replies = method._federation.exchange(
        method._message(site, "evaluate", DRIFT_CLIENT, method._seed("drift", site) | config, **arrays)
        for site in sites
    )
    method._spend(FORWARD * BATCHES * len(sites) * (1 + len(strengths)))
    by_site = {site: json.loads(str(reply.metrics["drifts"])) for site, reply in replies.items()}
    if broken := [site for site, drifts in by_site.items() if not np.isfinite(drifts[0])]:
        raise DivergedError(f"At {abridged(broken)}, even the weakest change gives NaN or infinite answers.")
    return [float(drift) for drift in np.mean(list(by_site.values()), axis=0)]
