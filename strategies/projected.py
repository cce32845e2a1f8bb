"""The null-space projection and the search for a strength, which the ledger's older forms use."""

from abc import ABC
from collections.abc import Mapping, Sequence
from statistics import mode

import numpy as np

from iff_fcu_app.core import events
from iff_fcu_app.core.errors import DivergedError, JobError, abridged
from iff_fcu_app.core.messages import Scalars, to_record
from iff_fcu_app.core.weights import Weights, weighted_average
from iff_fcu_app.ml.unlearning.projection import projection_matrix, strength_at
from strategies.drift import BATCHES, measure_drifts
from strategies.method import Method
from strategies.recovery_budget import FORWARD

COVARIANCE_CLIENT = "clients.projection:CovarianceClient"


class ProjectedMethod(Method, ABC):
    """The base class of a method that scales a change for as long as the remaining sites tolerate it.

    Such a method keeps the part of a change that the remaining sites' images hardly feel, by a null-space
    projection. It then scales that part up until the drift, which is the KL divergence on the remaining
    sites' images, reaches `unlearn.drift`.
    """

    def _projections(self, weights: Weights) -> Weights:
        """Return the null-space projection of each kernel of `weights` that may change, by the kernel's name.

        Raises:
            JobError: The model has no such kernel, or the sites' input covariances differ in shape.
            DivergedError: A site's input covariances are not finite.
        """
        projections = {}
        for name, covariance in self._input_covariances(weights).items():
            if covariance.size:  # it is empty for an array that may not change
                projections[name] = projection_matrix(covariance)
        if not projections:
            raise JobError(
                "The model has no Conv2d or Linear layer for the filter to work on. "
                "Choose options.ledger.form=once, or another method."
            )
        return projections

    def _input_covariances(self, weights: Weights) -> Weights:
        """Return the unweighted mean of the remaining sites' input covariances under `weights`."""
        record = to_record(weights)
        config: Scalars = {"steps": BATCHES}
        replies = self._federation.exchange(
            self._message(
                site, "train", COVARIANCE_CLIENT, self._seed("moments", site) | config, model=record
            )
            for site in self.sites
        )
        self._spend(FORWARD * BATCHES * len(self.sites))
        by_site = {site: reply.weights for site, reply in replies.items()}
        _check_covariances(by_site)
        return weighted_average(list(by_site.values()), [1] * len(by_site))

    def _search(self, weights: Weights, change: Weights, strengths: Sequence[float]) -> float:
        """Return the strength of a change at which the remaining sites' drift reaches `unlearn.drift`.

        Args:
            weights: The model before the change.
            change: What is added to the model at a strength of 1.
            strengths: The strengths to measure, in rising order. The result is at most the last of them.
        """
        drifts = measure_drifts(self, weights, change, strengths, self.sites)
        strength = strength_at(self.settings.unlearn.drift, strengths, drifts)
        events.note(f"The remaining sites tolerate a strength of {strength:.3g}.")
        return strength


def _check_covariances(by_site: Mapping[str, Weights]) -> None:
    """Raise unless the sites' input covariances are finite, and have the same shapes at every site.

    The server does not know the right shapes, so it takes the most common ones to be right.
    """
    shapes = {}
    broken = []
    for site, covariances in by_site.items():
        shapes[site] = tuple((name, matrix.shape) for name, matrix in covariances.items())
        if not all(np.isfinite(matrix).all() for matrix in covariances.values()):
            broken.append(site)
    usual_shapes = mode(shapes.values())
    if odd := [site for site in shapes if shapes[site] != usual_shapes]:
        raise JobError(
            f"{abridged(odd)} returned covariances of other shapes than the rest. Check its model's code."
        )
    if broken:
        raise DivergedError(f"The model has NaN or infinite activations at {abridged(broken)}.")
