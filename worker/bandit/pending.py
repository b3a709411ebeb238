"""Pending pulls: selections whose impressions have not been counted yet.

Without them a deterministic policy sends every request between two updates to one arm. For each arm the
store holds `outstanding` selections, and `mark`, the arm's impressions when that was written:

    flush:    outstanding = settle(...) + q;  mark = max(mark, impressions)
    pending = settle(...) + W * q

where q is this process's selections since its last flush and W the number of serving processes.
"""

import numpy as np

from worker.bandit.evidence import Floats

FADE_SECONDS = 30.0
HEADROOM = 100.0


def settle(
    outstanding: Floats, mark: Floats, impressions: Floats, seconds_since_written: Floats | float
) -> Floats:
    """What is still outstanding. `impressions` is the raw count, not an effective one.

    An arm that has had no impression since the mark keeps all of it. Otherwise each new impression settles
    one selection, and the rest is capped and fades, because lost auctions never become impressions.
    """
    left = np.clip(outstanding - (impressions - mark), 0.0, impressions + HEADROOM)
    fade = np.exp2(-np.maximum(seconds_since_written, 0.0) / FADE_SECONDS)
    return np.where(impressions <= mark, outstanding, left * fade)
