"""Deals images to sites, and each site's images to training, validation and test.

Draws come from NumPy's RandomState, whose stream is frozen: a request served years later must find
the same sites.
"""

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.config import DataSettings, SiteSettings
from iff_fcu_app.data.dataset import Dataset
from iff_fcu_app.errors import InputError

SPLITS = ("train", "validation", "test")
MAX_DRAWS = 100
LEFT_OUT = -1

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


def partition(dataset: Dataset, data: DataSettings, sites: SiteSettings) -> tuple[Integers, Integers]:
    """Return each image's site, or LEFT_OUT, and its position in SPLITS. A group is never divided."""
    by_group = data.keep_groups and dataset.groups is not None
    groups = np.asarray(dataset.groups) if by_group else np.arange(len(dataset.labels))
    _, first, group_of, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    random = np.random.RandomState(sites.seed)
    order = random.permutation(len(sizes))
    if data.max_images:
        order = order[np.cumsum(sizes[order]) <= data.max_images]
    site_of, split_of = np.full((2, len(sizes)), LEFT_OUT)
    site_of[order], split_of[order] = _draw(dataset.labels[first[order]], sizes[order], data, sites, random)
    return site_of[group_of], split_of[group_of]


def _draw(
    labels: Integers, sizes: Integers, data: DataSettings, sites: SiteSettings, random: np.random.RandomState
) -> tuple[Integers, Integers]:
    train_share = 1 - data.validation_share - data.test_share
    if sizes.sum() * train_share < sites.count * sites.min_size:
        raise InputError(
            f"{sizes.sum():,} images are too few for sites.count = {sites.count} with sites.min-size = "
            f"{sites.min_size} training images each. Lower one of the two, or use more images."
        )
    _, labels = np.unique(labels, return_inverse=True)
    class_sizes = np.bincount(labels, weights=sizes).astype(np.float64)
    split_shares = np.tile([train_share, data.validation_share, data.test_share], (len(class_sizes), 1))
    dirichlet = sites.split == "dirichlet"
    for _ in range(MAX_DRAWS if dirichlet else 1):
        site_of = _deal(labels, sizes, _site_shares(class_sizes, sites, random))
        split_of = np.empty_like(site_of)
        for site in range(sites.count):
            here = site_of == site
            split_of[here] = _deal(labels[here], sizes[here], split_shares)
        train_sizes = np.bincount(site_of, weights=sizes * (split_of == 0), minlength=sites.count)
        if train_sizes.min() >= sites.min_size:
            break
    else:
        cause = f"{MAX_DRAWS} Dirichlet draws at sites.alpha = {sites.alpha}" if dirichlet else "The split"
        remedy = "Raise sites.alpha, set sites.equal-size=true, or lower" if dirichlet else "Lower"
        raise InputError(
            f"{cause} left some site under sites.min-size = {sites.min_size} training images. "
            f"{remedy} sites.count or sites.min-size."
        )
    return site_of, split_of


def _site_shares(class_sizes: Floats, sites: SiteSettings, random: np.random.RandomState) -> Floats:
    """Each class's shares of the sites, as (classes, sites)."""
    shape = (len(class_sizes), sites.count)
    if sites.split == "iid":
        return np.full(shape, 1 / sites.count)
    # Normalised gammas are a Dirichlet draw. The floors keep a small alpha from ending in 0/0, here or below.
    shares: Floats = random.standard_gamma(sites.alpha, shape) + 1e-300
    shares = shares / shares.sum(axis=1, keepdims=True) + 1e-30
    # Sinkhorn scaling evens the sites' sizes and keeps the draw's odds ratios.
    for _ in range(10_000 if sites.equal_size else 0):
        site_sizes = class_sizes @ shares
        if np.ptp(site_sizes) < 0.01:
            break
        shares /= site_sizes
        shares /= shares.sum(axis=1, keepdims=True)
    return shares


def _deal(labels: Integers, sizes: Integers, shares: Floats) -> Integers:
    """Cut each class's groups, in their order, into bins that hold the `shares[class]` of its images."""
    bins = np.empty(len(labels), dtype=np.int64)
    owed = np.zeros(shares.shape[1])
    # Rounding errors carry over from the rarest class up, so the commonest absorbs them.
    for label in np.argsort(np.bincount(labels, weights=sizes), kind="stable"):
        members = labels == label
        ends = np.cumsum(sizes[members])
        owed += shares[label] * sizes[members].sum()
        edges = np.maximum.accumulate(np.cumsum(owed))[:-1]
        bins[members] = np.searchsorted(edges, ends - sizes[members] / 2)
        owed -= np.bincount(bins[members], weights=sizes[members], minlength=len(owed))
    return bins
