"""Deals images to sites, and each site's images to training, validation and test.

Draws come from NumPy's RandomState, whose stream is frozen: a request served years later must find
the same sites.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.config import DataSettings, SiteSettings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.data.dataset import SPLITS, Dataset, Integers

MAX_DRAWS = 100
LEFT_OUT, PUBLIC = -1, -2

Floats = NDArray[np.float64]


def partition(dataset: Dataset, data: DataSettings, sites: SiteSettings) -> tuple[Integers, Integers]:
    """Return each image's site, LEFT_OUT or PUBLIC, and its position in SPLITS. A group is never divided."""
    by_group = data.keep_groups and dataset.groups is not None
    groups = np.asarray(dataset.groups) if by_group else np.arange(len(dataset.labels.codes))
    if dataset.sites:  # each may number its patients from 1
        groups = groups * len(dataset.sites.names) + dataset.sites.codes
    _, first, group_of, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    labels, (given, shares) = dataset.labels.codes[first], _given_splits(dataset, data, first, group_of)
    random = np.random.RandomState(sites.seed)
    order = random.permutation(len(sizes))
    if data.max_images:
        order = order[np.cumsum(sizes[order]) <= data.max_images]

    site_of, split_of = np.full((2, len(sizes)), LEFT_OUT)
    if dataset.sites is None:
        # Only here: a named site's images are its own, and never public.
        trainable = order[given[order] == 0]
        site_of[trainable[np.cumsum(sizes[trainable]) <= sites.public_share * sizes[trainable].sum()]] = (
            PUBLIC
        )
        order = order[site_of[order] != PUBLIC]
        site_of[order], split_of[order] = _draw(
            labels[order], sizes[order], given[order], shares, sites, random
        )
        return site_of[group_of], split_of[group_of]
    site_of[order] = dataset.sites.codes[first[order]]
    in_order = np.argsort(first)
    for site, name in enumerate(dataset.sites.names):
        # From the site's own rows alone, so that another site's rows may be deleted.
        own = np.random.RandomState([sites.seed, zlib.crc32(name.encode())])
        here = own.permutation(in_order[site_of[in_order] == site])
        split_of[here] = _split(labels[here], sizes[here], given[here], shares)
    return site_of[group_of], split_of[group_of]


def _given_splits(
    dataset: Dataset, data: DataSettings, first: Integers, group_of: Integers
) -> tuple[Integers, Floats]:
    """Each group's split as the data gives it, and the shares that its training groups are cut into.

    A held-out split that the data lacks is taken from the training images.
    """
    splits = np.zeros(len(group_of), np.int64) if dataset.splits is None else dataset.splits
    if len(strays := np.flatnonzero(splits != splits[first][group_of])):
        pairs = [
            " and ".join(f"{dataset.describe(r)} in {SPLITS[splits[r]]}" for r in (first[group_of[row]], row))
            for row in strays[:10]
        ]
        raise InputError(
            "The data divides groups between splits, which flatters the scores. Give each group one split, "
            "or allow it with --set data.keep-groups=false:\n  " + abridged(pairs, separator="\n  ")
        )
    if 0 not in splits:
        raise InputError("The data's own splits have no training image. Mark some as 'train'.")
    validation, test = data.validation_share * (1 not in splits), data.test_share * (2 not in splits)
    return splits[first], np.array([1 - validation - test, validation, test])


def _split(labels: Integers, sizes: Integers, given: Integers, shares: Floats) -> Integers:
    splits, free = given.copy(), given == 0
    splits[free] = _deal(labels[free], sizes[free], np.tile(shares, (labels.max(initial=0) + 1, 1)))
    return splits


def _draw(
    labels: Integers,
    sizes: Integers,
    given: Integers,
    split_shares: Floats,
    sites: SiteSettings,
    random: np.random.RandomState,
) -> tuple[Integers, Integers]:
    if sizes[given == 0].sum() * split_shares[0] < sites.count * sites.min_size:
        raise InputError(
            f"{sizes.sum():,} images are too few for sites.count = {sites.count} with sites.min-size = "
            f"{sites.min_size} training images each. Lower one of the two, or use more images."
        )
    _, labels = np.unique(labels, return_inverse=True)
    class_sizes = np.bincount(labels, weights=sizes).astype(np.float64)
    dirichlet = sites.split == "dirichlet"
    site_of, split_of = np.empty((2, len(labels)), np.int64)
    for _ in range(MAX_DRAWS if dirichlet else 1):
        shares = _site_shares(class_sizes, sites, random)
        for split in np.unique(given):
            here = given == split
            site_of[here] = _deal(labels[here], sizes[here], shares)
        for site in range(sites.count):
            here = site_of == site
            split_of[here] = _split(labels[here], sizes[here], given[here], split_shares)
        train_sizes = np.bincount(site_of, weights=sizes * (split_of == 0), minlength=sites.count)
        if train_sizes.min() >= sites.min_size:
            return site_of, split_of
    cause = f"{MAX_DRAWS} Dirichlet draws at sites.alpha = {sites.alpha}" if dirichlet else "The split"
    remedy = "Raise sites.alpha, set sites.equal-size=true, or lower" if dirichlet else "Lower"
    raise InputError(
        f"{cause} left some site under sites.min-size = {sites.min_size} training images. "
        f"{remedy} sites.count or sites.min-size."
    )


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
    return np.asarray(shares)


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
