"""What the methods with an automatic strength share: the remaining sites' filters, and their drift."""

import json
from abc import ABC
from collections.abc import Mapping, Sequence
from statistics import mode

import numpy as np

from iff_fcu_app.core import events
from iff_fcu_app.core.errors import DivergedError, JobError, abridged
from iff_fcu_app.core.messages import Scalars, to_record
from iff_fcu_app.core.weights import Weights, weighted_average
from iff_fcu_app.ml.unlearning.projection import projection_matrix, strength_at
from strategies.method import Method
from strategies.recovery_budget import FORWARD

BATCHES = 2  # at each site, for each measurement


class ProjectedMethod(Method, ABC):
    def projections(self, weights: Weights) -> Weights:
        """For each kernel that may change."""
        client, config, record = (
            "clients.projection:CovarianceClient",
            Scalars(steps=BATCHES),
            to_record(weights),
        )
        replies = self.federation.exchange(
            self.message(site, "train", client, self.seed("moments", site) | config, model=record)
            for site in self.sites
        )
        self.spend(FORWARD * BATCHES * len(self.sites))
        pooled = weighted_average(_checked({s: r.weights for s, r in replies.items()}), [1] * len(replies))
        if not (
            projections := {
                name: projection_matrix(covariances)
                for name, covariances in pooled.items()
                if covariances.size
            }
        ):
            raise JobError(
                "The model has no Conv2d or Linear layer that an automatic strength could guard. "
                "Choose iff-fcu with a number for unlearn.learning-rate, or another method."
            )
        return projections

    def drifts(
        self, weights: Weights, change: Weights, strengths: Sequence[float], sites: Sequence[str]
    ) -> list[float]:
        """How far the answers move at `sites`, for each strength of `change`."""
        arrays = {"model": to_record(weights), "change": to_record(change)}
        client, config = (
            "clients.projection:DriftClient",
            Scalars(steps=BATCHES, strengths=json.dumps(strengths)),
        )
        replies = self.federation.exchange(
            self.message(site, "evaluate", client, self.seed("drift", site) | config, **arrays)
            for site in sites
        )
        self.spend(FORWARD * BATCHES * len(sites) * (1 + len(strengths)))
        each = {site: json.loads(str(reply.metrics["drifts"])) for site, reply in replies.items()}
        if broken := [site for site, own in each.items() if not np.isfinite(own[0])]:
            raise DivergedError(
                f"At {abridged(broken)}, even the weakest change gives NaN or infinite answers."
            )
        return [float(drift) for drift in np.mean(list(each.values()), axis=0)]

    def search(self, weights: Weights, change: Weights, strengths: Sequence[float]) -> float:
        """The strongest `change` that the remaining sites tolerate."""
        drifts = self.drifts(weights, change, strengths, self.sites)
        strength = strength_at(self.settings.unlearn.drift, strengths, drifts)
        events.note(f"The remaining sites tolerate a strength of {strength:.3g}.")
        return strength


def _checked(covariances: Mapping[str, Weights]) -> list[Weights]:
    """The server does not know their shapes, so the sites must agree."""
    shapes = {site: tuple((name, a.shape) for name, a in own.items()) for site, own in covariances.items()}
    usual = mode(shapes.values())
    if odd := [site for site, own in shapes.items() if own != usual]:
        raise JobError(
            f"{abridged(odd)} returned moments of other shapes than the rest. Check its model's code."
        )
    if broken := [s for s, own in covariances.items() if not all(np.isfinite(a).all() for a in own.values())]:
        raise DivergedError(f"The model has NaN or infinite activations at {abridged(broken)}.")
    return list(covariances.values())
