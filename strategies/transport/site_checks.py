"""Checks that real sites fit together. Simulated sites always do, since they share one table."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from iff_fcu_app.core import events
from iff_fcu_app.core.config import CLASSIFICATION
from iff_fcu_app.core.errors import InputError, abridged, printable
from iff_fcu_app.core.sites import SiteRecord, unlearnable_classes


def check_names(registered: Iterable[str]) -> None:
    """Raise an InputError if a name occurs twice among the nodes' `registered` names."""
    if repeated := [name for name, count in Counter(registered).items() if count > 1]:
        raise InputError(
            f"More than one node is registered as {abridged(repeated)}. Give each site a name of its own."
        )


def check_own_names(own: Mapping[str, str]) -> None:
    """Raise an InputError if a site calls itself by another name than its key is registered under.

    Args:
        own: The name that each site gives itself, by its registered name.
    """
    if faults := [f"{site} calls itself '{name}'" for site, name in own.items() if name != site]:
        raise InputError(
            f"{abridged(faults, separator='; ')}. A node config's site must be the name that the site's key "
            "is registered under. Correct it, or check that no two sites have swapped their folders."
        )


def check_classes(classes: Mapping[str, tuple[str, ...]], task: str) -> None:
    """Raise an InputError unless all sites have the same `classes` in order, and enough for the `task`."""
    usual, _ = Counter(classes.values()).most_common(1)[0]
    faults = [f"{site} {_difference(names, usual)}" for site, names in classes.items() if names != usual]
    if faults:
        holders = abridged([site for site, names in classes.items() if names == usual], 3)
        raise InputError(
            f"The sites do not agree on the classes. Beside those of {holders} ({abridged(usual)}):\n  "
            + abridged(faults, 50, "\n  ")
            + "\nCorrect the labels or, if a site just has no image of a class, list all in data.classes."
        )
    if len(usual) < 2 and task == CLASSIFICATION:
        raise InputError(f"The sites have one class, '{usual[0]}', and need two. Check their labels.")


def _difference(classes: tuple[str, ...], usual: tuple[str, ...]) -> str:
    """Return the words that say how a site's `classes` differ from the `usual` ones."""
    phrases = []
    if lacking := [name for name in usual if name not in classes]:
        phrases.append(f"lacks {abridged(lacking)}")
    if extra := [name for name in classes if name not in usual]:
        phrases.append(f"also has {abridged(extra)}")
    if not phrases:
        return "has them in another order"
    return " and ".join(phrases)


def check_data(sites: Mapping[str, SiteRecord], files: Mapping[str, str]) -> None:
    """Raise an InputError if two sites have the same images, or if no site has validation or test images.

    Args:
        sites: Each site's record, by name.
        files: For each site, a hash of its files that does not depend on their order.
    """
    holders = defaultdict(list)
    for site, digest in files.items():
        holders[digest].append(site)
    if duplicates := [names for names in holders.values() if len(names) > 1]:
        raise InputError(
            f"{' and '.join(duplicates[0])} have the same images. A site takes all that its data-path lists, "
            "so give each a folder or a table of its own."
        )
    if not any(record.train_size for record in sites.values()):
        raise InputError("No site has a training image. Mark some as 'train'.")
    for split in ("validation", "test"):
        if not any(sum(record.counts[split]) for record in sites.values()):
            raise InputError(f"No site gets a {split} image. Use more images, or raise data.{split}-share.")


def warn_of_data(
    sites: Mapping[str, SiteRecord], classes: Sequence[str], warnings: Mapping[str, Sequence[str]]
) -> None:
    """Tell the operator of each site's own `warnings`, and of `classes` that the `sites` cannot teach."""
    for site, texts in warnings.items():
        for text in texts:
            events.note(printable(f"Warning: at {site}: {text} `iff-fcu inspect` there says more."))
    if pooled := unlearnable_classes(classes, sites.values()):
        events.note(f"Warning: {pooled}")
