"""How long rewards take to arrive, learnt from the joined events."""

from typing import NamedTuple

import numpy as np

from worker.bandit.evidence import Floats

BINS = 48
# Bin b ends at ENDS[b] seconds. The store puts delays under 8 seconds in bin 0, and they count as none.
ENDS = 2.0 ** (np.arange(BINS) / 2)
_AGES = np.concatenate([[0.0], ENDS])


class Delay(NamedTuple):
    arrived: Floats  # the share of the rewards that has come by the end of each bin

    @classmethod
    def learn(cls, histogram: Floats, ages: Floats, impressions: Floats, older: float) -> "Delay":
        """From the delays seen so far, `impressions` of the given `ages`, and `older` ones past all delays.

        Only an impression as old as a delay can have shown it, so each bin is weighed against those alone.
        """
        bins = np.minimum(ENDS.searchsorted(ages, side="right"), BINS - 1)
        through = np.clip((ages - _AGES[bins]) / (ENDS[bins] - _AGES[bins]), 0.0, 1.0)
        inside = np.bincount(bins, impressions, BINS)
        exposed = older + inside.sum() - inside.cumsum() + np.bincount(bins, impressions * through, BINS)
        exposed[0] = older + inside.sum()
        # One reward's worth of impressions more, so that the first reward in a bin is not taken for many.
        rate = histogram / (exposed + max(exposed[0], 1.0) / histogram.sum())
        return cls(rate.cumsum() / rate.sum())

    def by(self, ages: Floats) -> Floats:
        """The share of an impression's expected reward that has come by each age, in seconds."""
        return np.interp(ages, ENDS, self.arrived)
