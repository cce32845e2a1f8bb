"""Collects brokered images from the remaining sites, and checks first that each of them consents."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
import psutil

from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.core.weights import Weights
from strategies.transport.federation import Federation

SHARE_IMAGES_CLIENT = "clients.share_images:ShareImagesClient"
WITHOUT_SHARING = (
    "These ways share no image: --method auto, --method fcu, any baseline, "
    "or --set unlearn.retain-source=local (or public)."
)


def brokered_samples(
    federation: Federation, settings: Settings, seeds: Mapping[str, Scalars], labelled: bool
) -> Weights:
    """Return training `images` from the remaining sites. They must never be written to disk.

    Args:
        federation: The sites.
        settings: The request's settings.
        seeds: For each remaining site, the config entry that seeds its draw.
        labelled: Whether the images' `labels` are returned too.
    """
    counts = pool_counts(federation, settings, list(seeds), labelled)
    pool_size, total = settings.unlearn.pool_size, sum(counts.values())
    if pool_size > total:
        events.note(
            f"unlearn.pool-size = {pool_size}, but only {total} images remain. The pool holds them all."
        )
    calls = []
    for site, count in counts.items():
        config = seeds[site] | {"count": count} | ({"labelled": True} if labelled else {})
        calls.append(federation.message(site, "query", SHARE_IMAGES_CLIENT, config))
    replies = federation.exchange(calls).values()

    def joined(key: str) -> bytes:
        return b"".join(bytes(reply.metrics[key]) for reply in replies)  # type: ignore[arg-type]

    shape = settings.data.shape
    samples: Weights = {"images": np.frombuffer(joined("images"), np.uint8).reshape(total, *shape)}
    if labelled:
        blank = find_task(settings.data.task, federation.classes).blank(shape[:-1])
        samples["labels"] = np.frombuffer(joined("labels"), blank.dtype).reshape(total, *blank.shape)
    return samples


def pool_counts(
    federation: Federation, settings: Settings, sites: Sequence[str], labelled: bool
) -> dict[str, int]:
    """Return how many mixup samples each site is to give, in proportion to the sites' sizes.

    A site that is to give none is left out.

    Args:
        federation: Knows each site's size, and the most images that it consents to share.
        settings: The request's settings, whose `unlearn.pool-size` is the number wanted.
        sites: The remaining sites.
        labelled: Whether the images are to go with their labels.

    Raises:
        InputError: A site does not consent, or the images would reach the server's disk.
    """
    sizes = {site: federation.sites[site].train_size for site in sites}
    counts = _proportional_counts(sizes, settings.unlearn.pool_size)
    _check_consent(counts, sizes, federation.share_limits)
    if labelled and (refusing := [site for site in counts if site in federation.unlabelled]):
        raise InputError(
            "The method would send other sites' images to the leaving one with their labels, and "
            f"{abridged(refusing)} must first set share-labels = true in its node config. {WITHOUT_SHARING}"
        )
    if settings.deployed and _superlink_has_a_database():
        raise InputError(
            "The SuperLink was started with --database, where brokered images would reach the disk. "
            f"Start it without. {WITHOUT_SHARING}"
        )
    return counts


def _proportional_counts(sizes: Mapping[str, int], wanted: int) -> dict[str, int]:
    """Divide `wanted` images among the sites by their `sizes`, or take all if there are fewer."""
    total = sum(sizes.values())
    pool_size = min(wanted, total)
    # Rounding the running totals, and not each share, makes the counts add up exactly.
    edges = [pool_size * running_total // total for running_total in accumulate(sizes.values(), initial=0)]
    counts = {}
    for site, (start, end) in zip(sizes, pairwise(edges), strict=True):
        if end > start:
            counts[site] = end - start
    return counts


def _check_consent(counts: Mapping[str, int], sizes: Mapping[str, int], limits: Mapping[str, int]) -> None:
    """Raise if a site's count is over its limit, and suggest a pool size that all sites allow."""
    refusals = []
    for site, count in counts.items():
        if site in limits and count > limits[site]:
            refusals.append(f"{site} allows {limits[site]:,} of the {count:,} asked for")
    if not refusals:
        return
    total = sum(sizes.values())
    allowed_size = min(limits[site] * total // size for site, size in sizes.items() if size)
    smaller_pool = f", or you can set unlearn.pool-size={allowed_size}" if allowed_size else ""
    raise InputError(
        "The method would send other sites' images to the leaving one, and not all consent: "
        f"{abridged(refusals, separator='; ')}. {WITHOUT_SHARING} Or else the sites can raise share-images "
        f"in their node configs{smaller_pool}."
    )


def _superlink_has_a_database() -> bool:
    """Return whether this process runs under a SuperLink that stores its messages in a database."""
    for process in psutil.Process().parents():
        words = process.as_dict(["cmdline"], ad_value=[])["cmdline"]
        is_superlink = any("flower-superlink" in word for word in words)
        if is_superlink and any(word.startswith("--database") for word in words):
            return True
    return False
