"""What a policy sees."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]
RewardRange = tuple[float, float]

TINY = 1e-12  # stands in for a zero that would be divided by


class Evidence(NamedTuple):
    """Each arm's record, with rewards scaled to [0, 1]. Arms are on the last axis, after any others.

    Counts may be fractional. `everyone` is the record of all the experiment's arms, for a policy that
    pools them; a subset keeps it.
    """

    impressions: Floats
    mean: Floats  # 0 for an arm without impressions
    square: Floats  # the mean of the squared rewards
    pending: Floats  # selections that are expected to become impressions
    everyone: "Everyone"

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
        return cls(count, mean, square, np.zeros(count.shape), Everyone(count, mean, square))

    def take(self, arms: Ints) -> "Evidence":
        """These arms alone. From evidence of shape (K,), `arms` may have any shape."""
        count, mean, square, pending, everyone = self
        return Evidence(
            count.take(arms, -1), mean.take(arms, -1), square.take(arms, -1), pending.take(arms, -1), everyone
        )

    def with_pending(self, pending: Floats) -> "Evidence":
        """The same with `pending` pulls for each arm: `settle(...) + W * q`. The array is not copied."""
        return Evidence(self.impressions, self.mean, self.square, pending, self.everyone)

    @property
    def variance(self) -> Floats:
        return np.maximum(self.square - self.mean * self.mean, 0.0)

    @property
    def overdue(self) -> Floats:
        """Pending pulls too many to be put down to lag or lost auctions: the arm is not being shown."""
        return np.maximum(self.pending - 10 * self.impressions - 100, 0.0)


class Everyone:
    """Summaries over all arms, each with a last axis of length 1. Worked out on first use."""

    def __init__(self, impressions: Floats, mean: Floats, square: Floats) -> None:
        self._impressions, self._mean, self._square = impressions, mean, square

    @cached_property
    def mean(self) -> Floats:
        """The reward of an impression, steadied by half a click in one impression."""
        return (_sum(self._impressions * self._mean) + 0.5) / (_sum(self._impressions) + 1)

    @cached_property
    def dispersion(self) -> Floats:
        """The rewards' variance over that of 0/1 rewards with the same means: 1 for clicks, else less."""
        count, mean = self._impressions, self._mean
        seen = np.maximum(self._square - mean * mean, 0.0)
        return (_sum(count * seen) + 1) / (_sum(count * mean * (1 - mean)) + 1)


def _sum(values: Floats) -> Floats:
    total: Floats = values.sum(-1, keepdims=True)
    return total
