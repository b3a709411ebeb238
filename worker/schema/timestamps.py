"""Kafka's record timestamps as producers really write them: absent, zero, or in the wrong unit."""

import numpy as np

from worker.bandit.evidence import Bools, Ints

# The time of a record with no usable timestamp. It owes nothing to when the record is read, so a rebuild
# repeats it. Such a record joins whatever the window, and is older than every time bucket.
UNDATED = 0
# The Unix seconds that a timestamp may stand for: the years 2001 to 2106. In this span, size tells the unit.
_EARLIEST, _LATEST = 10**9, 2**32


def record_times(timestamps: Ints) -> Ints:
    """Milliseconds, from timestamps in seconds, milliseconds, microseconds or nanoseconds; or `UNDATED`."""

    def is_in(units_a_second: int) -> Bools:
        return (_EARLIEST * units_a_second <= timestamps) & (timestamps < _LATEST * units_a_second)

    if (as_usual := is_in(1000)).all():
        return timestamps
    return np.select(
        [as_usual, is_in(1), is_in(10**6), is_in(10**9)],
        [timestamps, timestamps * 1000, timestamps // 1000, timestamps // 10**6],
        UNDATED,
    )
