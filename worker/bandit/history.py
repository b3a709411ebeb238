"""From the store's counts to effective ones: rewards still on their way, and forgetting.

An impression counts by the share of its reward that should have come by now, and with a half-life both it
and its reward fade with age. Everything here is by cell: an arm in a segment and a group.
"""

from typing import NamedTuple

import numpy as np

from worker.bandit.delay import Delay
from worker.bandit.evidence import Floats, Ints

HORIZON = 30 * 86400.0  # the age given to counts that are in no bucket


class Buckets(NamedTuple):
    """Counts by time, one entry for each cell and bucket. No impression is in two buckets."""

    cell: Ints
    start: Floats  # seconds
    width: Floats
    impressions: Floats
    rewards: Floats
    squares: Floats
    joined: Floats  # impressions with a decision id; 0 in an hour's bucket, as are the next two
    seconds: Floats  # the sum of their seconds from `start`
    seconds_squared: Floats


def learn_delay(histogram: Floats, totals: Floats, buckets: Buckets, now: float) -> Delay | None:
    """The experiment's delay, or None if its rewards come at once. It changes slowly, so it can be kept."""
    if not histogram[1:].any():
        return None
    live = buckets.joined > 0
    joined, recent = buckets.joined[live], buckets.impressions[live].sum()
    # The store does not say how many older impressions were joined: take the same share as of late.
    older = max(totals[:, 0].sum() - recent, 0.0) * (joined.sum() / recent if recent else 1.0)
    return Delay.learn(histogram, _ages(buckets, now)[:, live].ravel(), np.tile(joined / 2, 2), older)


def effective_counts(
    totals: Floats, buckets: Buckets, now: float, delay: Delay | None, half_life: float | None
) -> Floats:
    """Impressions, reward sum and sum of squares by cell, (C, 3) like `totals`.

    `now` is the time up to which rewards have been read. With no delay and no half-life this is `totals`
    itself.
    """
    if delay is None and half_life is None:
        return totals
    ages, cells = _ages(buckets, now), len(totals)
    awaited = 0 * buckets.joined if delay is None else buckets.joined * (1 - delay.by(ages).mean(0))
    if half_life is None:
        counts = totals.copy()
        counts[:, 0] -= np.bincount(buckets.cell, awaited, cells)
    else:
        weight = np.exp2(-ages / half_life).mean(0)
        oldest = np.exp2(-ages.max(initial=HORIZON) / half_life)
        counts = totals * oldest
        for column, values in enumerate((buckets.impressions, buckets.rewards, buckets.squares)):
            counts[:, column] += np.bincount(buckets.cell, values * (weight - oldest), cells)
        counts[:, 0] -= np.bincount(buckets.cell, awaited * weight, cells)
    counts[:, 0] = np.maximum(counts[:, 0], 0.0)
    return counts


def _ages(buckets: Buckets, now: float) -> Floats:
    """Two ages for each bucket, (2, B), with the mean and the spread of its impressions' ages."""
    since, joined = now - buckets.start, np.maximum(buckets.joined, 1.0)
    mean = np.where(buckets.joined > 0, buckets.seconds / joined, np.minimum(since, buckets.width) / 2)
    spread = np.sqrt(np.maximum(buckets.seconds_squared / joined - mean * mean, 0.0))
    ages: Floats = np.maximum(since - mean + np.stack([-spread, spread]), 0.0)
    return ages
