"""How many images each remaining site gives to a brokered pool, and whether it consents."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import psutil

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, abridged
from strategies.transport.federation import Federation

WITHOUT_SHARING = (
    "These ways share no image: --method auto, --method fcu, any baseline, "
    "or --set unlearn.retain-source=local (or public)."
)


def pool_counts(federation: Federation, settings: Settings, sites: Sequence[str]) -> dict[str, int]:
    """In proportion to their sizes. Raises unless all of them consent, and the pool stays in memory."""
    sizes = [federation.sites[site].train_size for site in sites]
    size = min(settings.unlearn.pool_size, total := sum(sizes))
    edges = [size * end // total for end in accumulate(sizes, initial=0)]
    counts = {site: b - a for site, (a, b) in zip(sites, pairwise(edges), strict=True) if b > a}
    if over := [site for site, count in counts.items() if count > federation.share_limits.get(site, count)]:
        limits = [f"{s} allows {federation.share_limits[s]:,} of the {counts[s]:,} asked for" for s in over]
        most = min(
            federation.share_limits[site] * total // each for site, each in zip(sites, sizes, strict=True)
        )
        raise InputError(
            "iff-fcu would send other sites' images to the leaving one, and not all consent: "
            f"{abridged(limits, separator='; ')}. {WITHOUT_SHARING} Or else the sites can raise share-images "
            f"in their node configs{f', or you can set unlearn.pool-size={most}' * bool(most)}."
        )
    if settings.deployed and _superlink_has_a_database():
        raise InputError(
            "The SuperLink was started with --database, where brokered images would reach the disk. "
            f"Start it without. {WITHOUT_SHARING}"
        )
    return counts


def _superlink_has_a_database() -> bool:
    commands = (
        process.as_dict(["cmdline"], ad_value=[])["cmdline"] for process in psutil.Process().parents()
    )
    return any(
        any("flower-superlink" in word for word in words) and any(w.startswith("--database") for w in words)
        for words in commands
    )
