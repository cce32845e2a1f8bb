"""Finds patients' IDs that may be one ID in two spellings."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from iff_fcu_app.data.assignment import Assignment


def simplified(name: str) -> tuple[str, ...]:
    """Return the words and the numbers of an ID, without case, punctuation, leading zeros or wide digits."""
    tokens = re.findall(r"\d+|[^\W\d_]+", unicodedata.normalize("NFKC", name).casefold())
    return tuple(token.lstrip("0") or "0" if token.isdigit() else token for token in tokens) or (name,)


def look_alikes(names: Iterable[str]) -> list[list[str]]:
    """Return each set of `names` that differ only in what `simplified` drops, or only in their separators."""
    by_tokens, by_text = defaultdict(set), defaultdict(set)
    for name in names:
        by_tokens[simplified(name)].add(name)
        text = re.sub(r"[\W_]", "", name)
        by_text[text].add(name)
    # 123-456 may be 123456, but 1-11 and 11-1 are two numberings.
    pools = [*by_tokens.values(), *(pool for text, pool in by_text.items() if text in pool)]
    return sorted(map(list, {tuple(sorted(pool)) for pool in pools if len(pool) > 1}))


def patients_at(assignment: Assignment, site: str | None) -> list[str]:
    """Return the IDs of the patients at a named `site`, or of all patients if the data names no sites."""
    dataset = assignment.dataset
    if dataset.groups is None:
        return []
    groups = dataset.groups
    if dataset.sites and site:
        groups = groups[dataset.sites.codes == assignment.names.index(site)]
    names = (dataset.group_names[group] for group in np.unique(groups).tolist())
    return [name for name in names if name and not name.startswith("\0")]
