"""Ridge regression from sums over images, and the temperature of its scores. docs/exact.md has the formulas.

Everything here computes in one thread, because the number of threads would change the last bits.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special
from threadpoolctl import threadpool_limits

from iff_fcu_app.core.arrays import Rows
from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.frozen import BIAS, WEIGHT
from iff_fcu_app.core.store.ridge_sums import ValidationSums
from iff_fcu_app.core.weights import Weights

# The head's inputs, with a row for each image, or (images, places, inputs) in segmentation.
Inputs = NDArray[np.float32]

# The bias of a class that no remaining site trains on. It gives that class a probability of 0.
ABSENT = -10_000
# The candidates for the temperature. Runs hold a sum for each, so these must never change.
TEMPERATURES = [2 ** (step / 8) for step in range(-64, 17)]


def empty_sums(inputs: int, classes: int) -> Weights:
    """Return the sums over no image, for a head with these numbers of `inputs` and `classes`.

    `gram` is the lower triangle of Z^T W Z, row by row, and `cross` is Z^T W Y. The last column of Z is 1.
    """
    side = inputs + 1
    return {"gram": np.zeros(side * (side + 1) // 2), "cross": np.zeros((side, classes))}


def site_sums(
    chunks: Iterable[tuple[Inputs, Inputs]], labels: Rows, shape: Sequence[int], balance: float
) -> Weights:
    """Return one site's sums, laid out as in `empty_sums`. They owe nothing to any other site.

    Args:
        chunks: The head's inputs for the site's training images, in order, each with the outputs that are
            wanted for them.
        labels: The class, or the stratum, of each of those images.
        shape: The head's numbers of classes and of inputs.
        balance: An image's weight is in proportion to its class's count ** -balance. The mean weight is 1.
    """
    classes, inputs = shape
    if not len(labels):  # the site only validates and tests
        return empty_sums(inputs, classes)
    weights = np.bincount(labels)[labels] ** -float(balance)
    roots = np.sqrt(weights / weights.mean())
    gram = np.zeros((inputs + 1, inputs + 1), order="F")
    cross = np.zeros((inputs + 1, classes))
    end = 0
    with threadpool_limits(1, "blas"):
        for chunk, wanted in chunks:
            start, end = end, end + len(chunk)
            chunk, wanted = chunk.reshape(-1, inputs), wanted.reshape(-1, classes)
            places = len(chunk) // (end - start)  # which share their image's weight
            chunk_roots = np.repeat(roots[start:end] / np.sqrt(places), places)[:, None]
            weighted = np.hstack([chunk, np.ones((len(chunk), 1))]) * chunk_roots
            gram = linalg.blas.dsyrk(1, weighted.T, beta=1, c=gram, overwrite_c=True)
            # Class by class, so that a column's bits do not depend on which other classes there are.
            for label in np.flatnonzero(wanted.any(axis=0)):
                rows = wanted[:, label] > 0
                cross[:, label] += (weighted[rows] * (chunk_roots[rows] * wanted[rows, label, None])).sum(
                    axis=0
                )
    return {"gram": linalg.lapack.dtrttp(gram)[0], "cross": cross}


def solve(sums: Iterable[Weights], penalty: float, findings: bool = False) -> Weights:
    """Add the sites' `sums` in their order, and return the head that minimises the weighted squared error.

    The `penalty` is on the squares of the weights, and not on the biases. With `findings`, each score
    estimates -1 or 1 in place of 0 or 1, so that its sign is the answer.

    Raises:
        JobError: The system is singular at this penalty.
    """
    gram: NDArray[np.float64] = np.zeros(())
    cross: NDArray[np.float64] = np.zeros(())
    for of_site in sums:
        gram, cross = gram + of_site["gram"], cross + of_site["cross"]
    side, classes = cross.shape
    present = cross[-1] > 0
    matrix, _ = linalg.lapack.dtpttr(side, gram)
    inputs = np.arange(side - 1)
    matrix[inputs, inputs] += penalty
    with threadpool_limits(1, "blas"):
        factor, failure = linalg.lapack.dpotrf(matrix, overwrite_a=True, clean=False)
        # Rounding can let a singular system through, with a pivot that is nothing but rounding error.
        pivots = np.diag(factor) ** 2
        if failure or not pivots.min() > np.finfo(float).eps * side * pivots[:-1].max():
            raise JobError(
                f"The sites' sums give a singular system at options.ridge.penalty = {penalty:g}, as when "
                "there are fewer distinct images than features. Start a new run with a higher penalty."
            )
        solution, _ = linalg.lapack.dpotrs(factor, cross[:, present])
    weight = np.zeros((classes, side - 1), np.float32)
    bias = np.full(classes, ABSENT, np.float32)
    weight[present], bias[present] = solution[:-1].T, solution[-1]
    if findings:
        weight[present], bias[present] = 2 * weight[present], 2 * bias[present] - 1
    return {WEIGHT: weight, BIAS: bias}


def validation_sums(
    chunks: Iterable[tuple[Inputs, Inputs]], head: Weights, findings: bool = False
) -> ValidationSums:
    """Return the sums from which the cross-entropy of a `head` follows at each of the `TEMPERATURES`.

    Args:
        chunks: As in `site_sums`, for a site's validation images. An image of a class that the head has not
            learnt is left out, since no temperature could help it.
        head: The solved head.
        findings: Whether each output is a choice of its own, between 0 and that output.
    """
    present = head[BIAS] != ABSENT
    column_of_class = np.cumsum(present) - 1
    weight, bias = head[WEIGHT][present].astype(np.float64), head[BIAS][present]
    log_partitions = np.zeros(len(TEMPERATURES))
    true = mean = 0.0
    count = 0
    with threadpool_limits(1, "blas"):
        for chunk, wanted in chunks:
            chunk, wanted = chunk.reshape(-1, chunk.shape[-1]), wanted.reshape(-1, len(present))
            if findings:
                margins = (chunk @ weight.T + bias).ravel()
                scores = np.stack([np.zeros_like(margins), margins], axis=1)
                choices = wanted[:, present].ravel().astype(np.int64)
            else:
                labels = wanted.argmax(axis=1)
                scores = chunk[present[labels]] @ weight.T + bias
                choices = column_of_class[labels[present[labels]]]
            count += len(scores)
            true += scores[np.arange(len(scores)), choices].sum()
            mean += scores.mean(axis=1).sum()
            scaled = scores / np.array(TEMPERATURES)[:, None, None]
            log_partitions += special.logsumexp(scaled, axis=2).sum(axis=1)
    return ValidationSums(images=count, true=true, mean=mean, log_partitions=log_partitions.tolist())


def best_temperature(of_sites: Sequence[ValidationSums]) -> float:
    """Return the temperature with the lowest cross-entropy over the sites, or 1 if they have no image."""
    images = sum(sums.images for sums in of_sites)
    if not images:
        return 1
    # As in Platt scaling, the labels are smoothed. Otherwise a few right answers would mean certainty.
    smoothing = 2 / (images + 2)
    losses = np.zeros(len(TEMPERATURES))
    for sums in of_sites:
        target = (1 - smoothing) * sums.true + smoothing * sums.mean
        losses += np.array(sums.log_partitions) - target / np.array(TEMPERATURES)
    return float(TEMPERATURES[np.argmin(losses)])


def calibrated(head: Weights, temperature: float) -> Weights:
    """Return `head` with its scores divided by the `temperature`, which makes them logits."""
    factor = np.where(head[BIAS] == ABSENT, 1, 1 / temperature).astype(np.float32)
    return {WEIGHT: head[WEIGHT] * factor[:, None], BIAS: head[BIAS] * factor}
