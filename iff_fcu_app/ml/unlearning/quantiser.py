"""FFMU's smoothed quantiser: the most probable of -1, 0 and +1, for a gradient with Gaussian noise."""

from statistics import NormalDist


def dead_zone(sigma: float, threshold: float) -> float:
    """The size of gradient up to which 0 is the most probable. Beyond it, the gradient's sign is."""
    cdf = NormalDist(sigma=sigma).cdf

    def zero_wins(gradient: float) -> bool:
        return cdf(threshold - gradient) - cdf(-threshold - gradient) > 1 - cdf(threshold - gradient)

    # At the threshold, +1 has an even chance. Below it, the lead of 0 only grows.
    low, high = 0.0, threshold
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if zero_wins(middle) else (low, middle)
    return low
