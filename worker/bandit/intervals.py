"""An arm's mean and how sure it is, from its impressions, reward sum and sum of squares.

Rewards in a range vary no more than clicks with the same mean do. So the methods made for clicks serve
for any reward, once the count is divided by the `dispersion`: the share of that largest variance seen.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from worker.bandit.evidence import Evidence, Floats, RewardRange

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


def moments(
    impressions: ArrayLike, sums: ArrayLike, squares: ArrayLike, reward_range: RewardRange
) -> Moments:
    arms = Evidence.of(impressions, sums, squares, reward_range)
    return Moments(arms.impressions, arms.mean, arms.variance, arms.dispersion)


def mean_intervals(
    impressions: ArrayLike, sums: ArrayLike, squares: ArrayLike, reward_range: RewardRange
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


def mean_interval(impressions: float, total: float, squares: float, reward_range: RewardRange) -> Interval:
    """The same for one set of totals that has impressions, with its mean."""
    lower, upper = map(float, mean_intervals(impressions, total, squares, reward_range))
    return Interval(min(max(float(total / impressions), lower), upper), lower, upper)
