"""Carries the sites' summed updates over a method's own step, so that they still add up to the weights."""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from iff_fcu_app.core.weights import Vector


def carried_sums(
    sum_of: Callable[[str], Vector],
    before: Vector,
    after: Vector,
    shares: Mapping[str, float],
    hosts: Collection[str],
) -> Iterator[tuple[str, Vector]]:
    """Yield each remaining site with its sum after a method's step. Yield none if the step is unexplained.

    The step is explained as a factor on the remaining sites' sums, another on the rest, and a remainder. A
    remaining site keeps its sum times that factor. Everything else is shared out among those sites, so that
    no file holds a removed site's updates by themselves. If parts have left, all that goes to their sites.

    Args:
        sum_of: Returns a site's sum before the step.
        before: The trainable parameters before the step, minus the initial ones.
        after: The same after the step.
        shares: Each remaining site's weight in the average.
        hosts: The remaining sites that a part has left.
    """
    others = [site for site in shares if site not in hosts]
    of_others = np.zeros_like(before)
    for site in others:
        of_others += sum_of(site)
    columns = np.stack([of_others, before - of_others], axis=1)
    factors = np.linalg.lstsq(columns, after)[0]
    if np.linalg.norm(after - columns @ factors) > np.linalg.norm(before):
        return  # the method has moved the weights further than all the training did
    rest = after - factors[0] * of_others
    mean_of_hosts = sum(sum_of(site) for site in hosts) / max(1, len(hosts))
    for site, share in shares.items():
        if site in hosts:  # each keeps what tells it from the other hosts
            yield site, rest / len(hosts) + factors[1] * (sum_of(site) - mean_of_hosts)
        else:
            yield site, factors[0] * sum_of(site) + (0 if hosts else share) * rest
