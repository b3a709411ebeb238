"""An arm's mean and how sure it is, from its impressions, reward sum and sum of squares.

Rewards in a range vary no more than clicks with the same mean do. So the methods made for clicks serve
for any reward, once the count is divided by the `dispersion`: the share of that largest variance seen.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Range = tuple[float, float]

Z95 = 1.959964


class Interval(NamedTuple):
    """An estimate with its 95% interval."""

    estimate: float
    lower: float
    upper: float


class Moments(NamedTuple):
    """Per arm, with the reward range mapped to [0, 1]."""

    impressions: Floats
    mean: Floats
    variance: Floats
    dispersion: Floats


def moments(impressions: ArrayLike, sums: ArrayLike, squares: ArrayLike, reward_range: Range) -> Moments:
    low, high = reward_range
    width = high - low
    count = np.asarray(impressions, dtype=float)
    divisor = np.where(count > 0, count, np.inf)
    # Plain rewards may be counted before their impressions, so the totals can be out of range for a while.
    first = np.clip(np.asarray(sums, dtype=float) / divisor, low, high) / width
    second = np.asarray(squares, dtype=float) / divisor / width / width
    mean = np.clip(first - low / width, 0, 1)
    largest = mean * (1 - mean)
    variance = np.clip(second - first**2, 0, largest)
    seen = np.divide(variance, largest, out=np.ones_like(mean), where=largest > 0)
    # A few rewards say little about the size of the next, so assume the worst until there are more.
    # At least this many of the rewards were not 0.
    rewarded = count * np.minimum(np.maximum(first**2 / np.maximum(second, 1e-300), second), 1)
    return Moments(count, mean, variance, seen + (1 - seen) / (1 + rewarded) ** 2)


def mean_intervals(
    impressions: ArrayLike, sums: ArrayLike, squares: ArrayLike, reward_range: Range
) -> tuple[Floats, Floats]:
    """The lower and upper ends of each arm's 95% Wilson interval; with no impressions, the whole range."""
    arms = moments(impressions, sums, squares, reward_range)
    count = arms.impressions / arms.dispersion
    centre = (count * arms.mean + Z95**2 / 2) / (count + Z95**2)
    radius = Z95 * np.sqrt(count * arms.mean * (1 - arms.mean) + Z95**2 / 4) / (count + Z95**2)
    low, high = reward_range
    lower = np.where(arms.mean > 0, centre - radius, 0)
    upper = np.where(arms.mean < 1, centre + radius, 1)
    return np.clip(low + lower * (high - low), low, high), np.clip(low + upper * (high - low), low, high)
