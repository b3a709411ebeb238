"""What a policy sees."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]
RewardRange = tuple[float, float]

TINY = 1e-12  # stands in for a zero that would be divided by
_FULL_SAY = 20.0  # the clicks at which an arm has half its full say in the typical mean


class Everyone:
    """All the arms of an experiment, for a policy that pools them."""

    def __init__(self, impressions: Floats, mean: Floats, dispersion: Floats) -> None:
        self._arms = impressions, mean, dispersion

    @cached_property
    def typical(self) -> Floats:
        """The mean of a typical arm, above 0 and below 1. Well-known arms count alike, however busy."""
        count, mean, dispersion = self._arms

        def average(weights: Floats) -> Floats:
            return np.asarray((row_sums(weights * mean) + 0.5) / (row_sums(weights) + 1))

        count = count / dispersion
        return average(count / (1 + count * (average(count) / _FULL_SAY)))


class Evidence(NamedTuple):
    """Each arm's record, with rewards scaled to [0, 1]. Arms are on the last axis, after any others.

    Counts may be fractional. A subset of the arms keeps `everyone`.
    """

    impressions: Floats
    mean: Floats  # 0 for an arm without impressions
    square: Floats  # the mean of the squared rewards
    dispersion: Floats  # the variance over that of 0/1 rewards with this mean: 1 for clicks, else less
    pending: Floats  # selections that are expected to become impressions
    everyone: Everyone

    @classmethod
    def of(
        cls,
        impressions: ArrayLike,
        rewards: ArrayLike,
        squares: ArrayLike,
        reward_range: RewardRange = (0, 1),
    ) -> "Evidence":
        """From impressions, sums of rewards and sums of squared rewards, in the experiment's own units."""
        count, total, square = (np.asarray(x, dtype=np.float64) for x in (impressions, rewards, squares))
        low, high = reward_range
        if (low, high) != (0, 1):
            square = (square - 2 * low * total + low * low * count) / (high - low) ** 2
            total = (total - low * count) / (high - low)
        # Rewards can outrun their impressions, and a range can be narrowed after the fact.
        share = (count > 0) / np.maximum(count, TINY)
        mean = np.minimum(np.maximum(total * share, 0.0), 1.0)
        square = np.minimum(square * share, mean)
        dispersion = _dispersion(count, mean, square, zero=low / (low - high))
        return cls(count, mean, square, dispersion, np.zeros(count.shape), Everyone(count, mean, dispersion))

    @classmethod
    def of_clicks(cls, impressions: Floats, clicks: Floats) -> "Evidence":
        """A quicker `of`, for whole numbers of impressions and of rewards that are 0 or 1."""
        ones = _ones(clicks.shape)
        mean = clicks / np.maximum(impressions, ones)
        return cls(impressions, mean, mean, ones, np.zeros(mean.shape), Everyone(impressions, mean, ones))

    def take(self, arms: Ints) -> "Evidence":
        """These arms alone. From evidence of shape (K,), `arms` may have any shape."""
        return Evidence._make([*(values.take(arms, -1) for values in self[:5]), self.everyone])

    def with_pending(self, pending: Floats) -> "Evidence":
        """The same with `pending` pulls for each arm: `settle(...) + W * q`. The array is not copied."""
        return Evidence(self.impressions, self.mean, self.square, self.dispersion, pending, self.everyone)

    @property
    def variance(self) -> Floats:
        return np.maximum(self.square - self.mean * self.mean, 0.0)

    @property
    def overdue(self) -> Floats:
        """Pending pulls too many to be put down to lag or lost auctions: the arm is not being shown."""
        return np.maximum(self.pending - 10 * self.impressions - 100, 0.0)


def _dispersion(count: Floats, mean: Floats, square: Floats, zero: float) -> Floats:
    if not np.count_nonzero(mean - square):
        return _ones(mean.shape)
    variance, largest = np.maximum(square - mean * mean, 0.0), mean * (1 - mean)
    seen = np.divide(variance, largest, out=np.ones_like(mean), where=largest > variance)
    # A few rewards say little about the size of the next, so assume the worst until there are more.
    # At least `rewarded` of them were not 0.
    signal = (mean - zero) ** 2
    rewarded = count * np.maximum(signal / (signal + variance + 1e-24), signal + variance)
    return np.asarray(seen + (1 - seen) / (1 + rewarded) ** 2)


def row_sums(values: Floats | Bools) -> Floats:
    """`values.sum(-1, keepdims=True)`, thrice as quick over short rows."""
    sums: Floats = values.dot(_ones((values.shape[-1], 1)))
    return sums


@lru_cache(maxsize=128)
def _ones(shape: tuple[int, ...]) -> Floats:
    ones = np.ones(shape)
    ones.flags.writeable = False
    return ones
