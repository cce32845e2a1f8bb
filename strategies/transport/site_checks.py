"""What real sites must have in common. A simulation's have it, since they share one table."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import SiteRecord


def check_names(registered: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(registered).items() if count > 1]:
        raise InputError(
            f"More than one node is registered as {abridged(repeated)}. Give each site a name of its own."
        )


def check_own_names(own: Mapping[str, str]) -> None:
    """By the name that its key is registered under."""
    if faults := [f"{site} calls itself '{name}'" for site, name in own.items() if name != site]:
        raise InputError(
            f"{abridged(faults, separator='; ')}. A node config's site must be the name that the site's key "
            "is registered under. Correct it, or check that no two sites have swapped their folders."
        )


def check_classes(classes: Mapping[str, tuple[str, ...]]) -> None:
    ((usual, _),) = Counter(classes.values()).most_common(1)
    faults = []
    for site, own in classes.items():
        lacking, extra = [c for c in usual if c not in own], [c for c in own if c not in usual]
        words = [f"lacks {abridged(lacking)}"] * bool(lacking) + [f"also has {abridged(extra)}"] * bool(extra)
        if own != usual:
            faults.append(f"{site} {' and '.join(words) or 'has them in another order'}")
    if faults:
        holders = abridged([site for site, own in classes.items() if own == usual], 3)
        raise InputError(
            f"The sites do not agree on the classes. Beside those of {holders} ({abridged(usual)}):\n  "
            + abridged(faults, 50, "\n  ")
            + "\nCorrect the labels or, if a site just has no image of a class, list all in data.classes."
        )
    if len(usual) < 2:
        raise InputError(f"The sites have one class, '{usual[0]}', and need two. Check their labels.")


def check_data(sites: Mapping[str, SiteRecord], files: Mapping[str, str]) -> None:
    """`files` has a hash of each site's, whatever their order."""
    holders = defaultdict(list)
    for site, digest in files.items():
        holders[digest].append(site)
    if same := next((each for each in holders.values() if len(each) > 1), None):
        raise InputError(
            f"{' and '.join(same)} have the same images. A site takes all that its data-path lists, "
            "so give each a folder or a table of its own."
        )
    for split in ("validation", "test"):
        if not any(sum(record.counts[split]) for record in sites.values()):
            raise InputError(f"No site gets a {split} image. Use more images, or raise data.{split}-share.")
