"""Deals images to sites, and each site's images to training, validation and test.

What is dealt is whole groups, such as all images of one patient. So the arrays `labels`, `sizes` and `given`
in this module have one entry per group: its first image's class, its number of images, and the split that the
data gives it.

Draws come from NumPy's RandomState, whose stream is frozen: a request served years later must find the same
sites.
"""

import math
import zlib

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.config import DataSettings, OwnSite, SiteSettings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.data.dataset import SPLITS, TEST, TRAIN, VALIDATION, Dataset, Integers

MAX_DRAWS = 100
# These stand in place of a site's number.
LEFT_OUT = -1  # the image is not in the subset that data.max-images chooses
PUBLIC = -2
CENTRAL = -3  # the image is in the central test set

Floats = NDArray[np.float64]


def partition(dataset: Dataset, data: DataSettings, sites: SiteSettings) -> tuple[Integers, Integers]:
    """Assign each image to a site and a split. A group is never divided.

    Args:
        dataset: The images. Any sites and splits that it gives are kept.
        data: The settings for the groups, the splits and the size of a subset.
        sites: The seed, and the settings for generated sites.

    Returns:
        Each image's site, which is its number, LEFT_OUT, PUBLIC or CENTRAL, and its position in SPLITS.
    """
    _, first_rows, group_of, sizes = np.unique(
        group_numbers(dataset, data), return_index=True, return_inverse=True, return_counts=True
    )
    labels = dataset.labels.codes[first_rows]
    given, shares = _given_splits(dataset, data, first_rows, group_of)
    if TRAIN not in given and not isinstance(sites, OwnSite):  # a real site may only score the models
        raise InputError("The data's own splits have no training image. Mark some as 'train'.")
    random = np.random.RandomState(sites.seed)
    order = random.permutation(len(sizes))
    if data.max_images:
        order = order[np.cumsum(sizes[order]) <= data.max_images]

    site_of = np.full(len(sizes), LEFT_OUT)
    split_of = np.full(len(sizes), LEFT_OUT)
    _check_central_test(dataset, sites)
    if sites.central_test:
        is_central = given[order] == TEST
        if not is_central.any():
            test_shares = np.array([1 - data.test_share, 0, data.test_share])
            is_central = _split(labels[order], sizes[order], given[order], test_shares) == TEST
        site_of[order[is_central]], split_of[order[is_central]] = CENTRAL, TEST
        order = order[~is_central]
        # The audit needs test images at the sites too.
        shares = np.array([1 - shares[VALIDATION] - data.test_share, shares[VALIDATION], data.test_share])
    if dataset.sites is None:
        # Only generated sites have public images. A named site's images are its own.
        trainable = order[given[order] == TRAIN]
        is_public = np.cumsum(sizes[trainable]) <= sites.public_share * sizes[trainable].sum()
        site_of[trainable[is_public]] = PUBLIC
        order = order[site_of[order] != PUBLIC]
        site_of[order], split_of[order] = _draw_sites(
            labels[order], sizes[order], given[order], shares, sites, random
        )
    else:
        site_of[order] = dataset.sites.codes[first_rows[order]]
        in_row_order = np.argsort(first_rows)
        for site, name in enumerate(dataset.sites.names):
            # The draw depends on the site's own rows alone, so that another site's rows may be deleted.
            site_random = np.random.RandomState([sites.seed, zlib.crc32(name.encode())])
            groups = site_random.permutation(in_row_order[site_of[in_row_order] == site])
            split_of[groups] = _split(labels[groups], sizes[groups], given[groups], shares)
    return site_of[group_of], split_of[group_of]


def _check_central_test(dataset: Dataset, sites: SiteSettings) -> None:
    """Raise an InputError unless `sites.central-test` fits what the data says of its sites."""
    if dataset.test_has_no_site and not sites.central_test:
        raise InputError(
            "The data gives each site its training images, but has one test set for all. "
            "Add --set sites.central-test=true, or give each site its test images."
        )
    if sites.central_test and dataset.sites is not None and not dataset.test_has_no_site:
        raise InputError(
            "Every image belongs to a named site, so none can go into a central test set. "
            "Drop sites.central-test, or have the sites drawn by another sites.split."
        )


def group_numbers(dataset: Dataset, data: DataSettings) -> Integers:
    """Return a number for each image's group. If groups are unknown or not kept, each image is a group."""
    if data.keep_groups and dataset.groups is not None:
        groups = np.asarray(dataset.groups)
    else:
        groups = np.arange(len(dataset.labels.codes))
    if dataset.sites:  # each site may number its patients from 1
        groups = groups * len(dataset.sites.names) + dataset.sites.codes
    return groups


def _given_splits(
    dataset: Dataset, data: DataSettings, first_rows: Integers, group_of: Integers
) -> tuple[Integers, Floats]:
    """Return each group's split as the data gives it, and the shares that its training groups are cut into.

    A held-out split that the data lacks is taken from the training images.
    """
    splits = np.zeros(len(group_of), np.int64) if dataset.splits is None else dataset.splits
    given = splits[first_rows]
    strays = np.flatnonzero(splits != given[group_of])
    if len(strays):

        def describe(row: int) -> str:
            return f"{dataset.describe(row)} in {SPLITS[splits[row]]}"

        pairs = [f"{describe(first_rows[group_of[row]])} and {describe(row)}" for row in strays.tolist()]
        raise InputError(
            "The data divides groups between splits, which flatters the scores. Give each group one split, "
            "or allow it with --set data.keep-groups=false:\n  " + abridged(pairs, separator="\n  ")
        )
    validation = 0.0 if VALIDATION in splits else data.validation_share
    test = 0.0 if TEST in splits else data.test_share
    return given, np.array([1 - validation - test, validation, test])


def _split(labels: Integers, sizes: Integers, given: Integers, shares: Floats) -> Integers:
    """Return the splits of one site's groups. Each class's training groups are cut into `shares`."""
    splits = given.copy()
    free = given == TRAIN
    shares_by_class = np.tile(shares, (labels.max(initial=0) + 1, 1))
    splits[free] = _deal(labels[free], sizes[free], shares_by_class)
    return splits


def _draw_sites(
    labels: Integers,
    sizes: Integers,
    given: Integers,
    split_shares: Floats,
    sites: SiteSettings,
    random: np.random.RandomState,
) -> tuple[Integers, Integers]:
    """Return each group's generated site and split. A draw that leaves a site too small is repeated."""
    if sizes[given == TRAIN].sum() * split_shares[0] < sites.count * sites.min_size:
        raise InputError(
            f"{sizes.sum():,} images are too few for sites.count = {sites.count} with sites.min-size = "
            f"{sites.min_size} training images each. Lower one of the two, or use more images."
        )
    _, labels = np.unique(labels, return_inverse=True)
    class_sizes = np.bincount(labels, weights=sizes).astype(np.float64)
    dirichlet = sites.split == "dirichlet"
    draws = MAX_DRAWS if dirichlet else 1
    deal = _deal_to_holders if sites.split == "pathological" else _deal
    site_of = np.empty(len(labels), np.int64)
    split_of = np.empty(len(labels), np.int64)
    for _ in range(draws):
        shares = _site_shares(class_sizes, sites, random)
        for split in np.unique(given):
            here = given == split
            site_of[here] = deal(labels[here], sizes[here], shares)
        for site in range(sites.count):
            here = site_of == site
            split_of[here] = _split(labels[here], sizes[here], given[here], split_shares)
        train_sizes = np.bincount(site_of, weights=sizes * (split_of == TRAIN), minlength=sites.count)
        if train_sizes.min() >= sites.min_size:
            return site_of, split_of
    cause = f"{MAX_DRAWS} Dirichlet draws at sites.alpha = {sites.alpha}" if dirichlet else "The split"
    remedy = "Raise sites.alpha, set sites.equal-size=true, or lower" if dirichlet else "Lower"
    raise InputError(
        f"{cause} left some site under sites.min-size = {sites.min_size} training images. "
        f"{remedy} sites.count or sites.min-size."
    )


def _site_shares(class_sizes: Floats, sites: SiteSettings, random: np.random.RandomState) -> Floats:
    """Return the share of each class that each site gets, as an array of shape (classes, sites)."""
    shape = (len(class_sizes), sites.count)
    if sites.split == "iid":
        return np.full(shape, 1 / sites.count)
    if sites.split == "pathological":
        return _pathological_shares(len(class_sizes), sites, random)
    # Normalised gammas are a Dirichlet draw. The floors keep a small alpha from ending in 0/0, here or below.
    shares: Floats = random.standard_gamma(sites.alpha, shape) + 1e-300
    shares = shares / shares.sum(axis=1, keepdims=True) + 1e-30
    if not sites.equal_size:
        return np.asarray(shares)
    # Sinkhorn scaling evens the sites' sizes and keeps the draw's odds ratios.
    for _ in range(10_000):
        site_sizes = class_sizes @ shares
        if np.ptp(site_sizes) < 0.01:
            break
        shares /= site_sizes
        shares /= shares.sum(axis=1, keepdims=True)
    return np.asarray(shares)


def _pathological_shares(classes: int, sites: SiteSettings, random: np.random.RandomState) -> Floats:
    """Return shares with which each site has `sites.classes-per-site` classes (McMahan et al., 2017).

    Each site takes the classes that the fewest sites have so far, and a class's holders share it equally.
    """
    each = sites.classes_per_site
    if not classes / sites.count <= each <= classes:
        raise InputError(
            f"sites.classes-per-site = {each} cannot spread {classes} classes over {sites.count} sites. "
            f"Choose from {math.ceil(classes / sites.count)} to {classes}."
        )
    holds = np.zeros((classes, sites.count))
    for site in range(sites.count):
        order = random.permutation(classes)
        holds[order[np.argsort(holds.sum(axis=1)[order], kind="stable")[:each]], site] = 1
    return np.asarray(holds / holds.sum(axis=1, keepdims=True))


def _deal_to_holders(labels: Integers, sizes: Integers, shares: Floats) -> Integers:
    """Deal as `_deal` does, but class by class, so that no rounding gives a bin a class that it lacks."""
    bins = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        members, holders = labels == label, np.flatnonzero(shares[label])
        one_class = np.zeros_like(labels[members])
        bins[members] = holders[_deal(one_class, sizes[members], shares[label, holders][None])]
    return bins


def _deal(labels: Integers, sizes: Integers, shares: Floats) -> Integers:
    """Return a bin for each group, such as a site or a split.

    Each class's groups are cut, in their order, into bins that hold the `shares[class]` of its images.
    """
    bins = np.empty(len(labels), dtype=np.int64)
    owed = np.zeros(shares.shape[1])  # how many images each bin should still get
    # Rounding errors carry over from the rarest class up, so the commonest absorbs them.
    for label in np.argsort(np.bincount(labels, weights=sizes), kind="stable"):
        members = labels == label
        ends = np.cumsum(sizes[members])
        owed += shares[label] * sizes[members].sum()
        edges = np.maximum.accumulate(np.cumsum(owed))[:-1]
        # A group goes to the bin in which its middle falls.
        bins[members] = np.searchsorted(edges, ends - sizes[members] / 2)
        owed -= np.bincount(bins[members], weights=sizes[members], minlength=len(owed))
    return bins
