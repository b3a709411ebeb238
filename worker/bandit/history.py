"""From the store's running sums to effective counts: rewards still on their way, and forgetting.

An impression counts by the share of its reward that should have come by now, and with a half-life both it
and its reward fade with age. Everything here is by cell: an arm in a segment and a group.
"""

import numpy as np

from worker.bandit.delay import Delay
from worker.bandit.evidence import Floats

OLDEST = 30 * 86400.0  # the age given to counts that are older, or whose age is not known


def learn_delay(histogram: Floats, recency: Floats) -> Delay | None:
    """The experiment's delay, or None if its rewards come at once. It changes slowly, so it can be kept."""
    return Delay.learn(histogram, recency.sum(0)) if histogram[1:].any() else None


def effective_counts(faded: Floats, recency: Floats, delay: Delay | None, half_life: float) -> Floats:
    """Impressions, reward sum and sum of squares by cell, from the same as the half-life has faded them."""
    if delay is None:
        return faded
    counts = faded.copy()
    counts[:, 0] -= np.clip(recency @ delay.awaited(half_life), 0.0, faded[:, 0])
    return counts
