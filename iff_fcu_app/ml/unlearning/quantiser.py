"""FFMU's smoothed quantiser: the most probable of -1, 0 and +1, for a gradient with Gaussian noise."""

from statistics import NormalDist


def dead_zone(sigma: float, threshold: float) -> float:
    """Return the size of gradient up to which the quantiser gives 0. Beyond it, it gives the gradient's sign.

    Args:
        sigma: The standard deviation of the noise.
        threshold: The size up to which a gradient with its noise counts as 0.
    """
    cdf = NormalDist(sigma=sigma).cdf

    def zero_wins(gradient: float) -> bool:
        chance_of_zero = cdf(threshold - gradient) - cdf(-threshold - gradient)
        chance_of_one = 1 - cdf(threshold - gradient)
        return chance_of_zero > chance_of_one

    # Bisection finds the edge: at the threshold +1 has an even chance, and below it the lead of 0 only grows.
    low, high = 0.0, threshold
    for _ in range(60):
        middle = (low + high) / 2
        if zero_wins(middle):
            low = middle
        else:
            high = middle
    return low
