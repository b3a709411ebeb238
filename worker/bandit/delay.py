"""How long rewards take to arrive, learnt from the joined events.

Both the learning and its use need sums over impressions of some function of their age. To keep the
impressions' times would cost memory without end. Instead a set of impressions is kept as its *recency*: for
each of a few time scales, the sum of `exp(-age / scale)`. Those sums can be added to, taken from and aged,
and any smooth function of age is close to a weighted sum of them.
"""

from typing import NamedTuple

import numpy as np

from worker.bandit.evidence import Floats, Ints

BINS = 48
# Bin b ends at ENDS[b] seconds.
ENDS = 2.0 ** (np.arange(BINS) / 2)
# From four seconds to six weeks. The last never fades, so its sum is the number of impressions.
TIME_SCALES = np.append(4 * 2.5 ** np.arange(16), np.inf)
# A delay this short is the pipeline's own, and too short to mislead a policy. It counts as none.
_INSTANT_SECONDS = 8
# The ages at which a function of age is given, and what turns its values there into weights of the recency.
_AGES = np.append(0.0, np.geomspace(1, ENDS[-1], 200))
_TO_WEIGHTS = np.linalg.pinv(np.exp(-_AGES[:, None] / TIME_SCALES), rcond=1e-4)
# For each bin, the weights of how far through the bin an impression's age has got.
_THROUGH = _TO_WEIGHTS @ np.clip((_AGES[:, None] - ENDS) / np.diff(ENDS, prepend=0.0) + 1, 0.0, 1.0)


def delay_bins(seconds: Floats) -> Ints:
    return np.minimum(ENDS.searchsorted(seconds, side="right"), BINS - 1) * (seconds >= _INSTANT_SECONDS)


def recency_at(ages: Floats) -> Floats:
    """That of one impression of each age, in seconds."""
    recency: Floats = np.exp(np.multiply.outer(-ages, 1 / TIME_SCALES))
    return recency


class Delay(NamedTuple):
    arrived: Floats  # the share of the rewards that has come by the end of each bin

    @classmethod
    def learn(cls, histogram: Floats, recency: Floats) -> "Delay":
        """From the delays seen so far, and the recency of all the joined impressions.

        Only an impression as old as a delay can have shown it, so each bin is weighed against those alone.
        """
        impressions = max(recency[-1], 1.0)
        exposed = np.clip(recency @ _THROUGH, 0.0, impressions)
        exposed[0] = impressions
        # One reward's worth of impressions more, so that the first reward in a bin is not taken for many.
        rate = histogram / (exposed + impressions / histogram.sum())
        return cls(rate.cumsum() / rate.sum())

    def awaited(self, half_life: float = np.inf) -> Floats:
        """The weights that turn a recency into how many impressions' worth of reward is still to come."""
        still_to_come = 1 - np.interp(_AGES, ENDS, self.arrived)
        weights: Floats = _TO_WEIGHTS @ (still_to_come * np.exp2(-_AGES / half_life))
        return weights
