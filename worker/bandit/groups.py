"""Working on groups of rows in numpy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker.bandit.evidence import Bools, Floats, Ints


def run_starts(*columns: NDArray[Any]) -> Bools:
    """True for the first row, and for each row that differs from the one before in any of the columns."""
    starts = np.zeros(len(columns[0]), bool)
    starts[:1] = True
    for column in columns:
        starts[1:] |= column[1:] != column[:-1]
    return starts


def sums_by(groups: Ints, values: Floats, size: int) -> Floats:
    """Adds up rows by their group's number: (N, M) to (size, M)."""
    sums = np.empty((size, values.shape[1]))
    for column, numbers in enumerate(values.T):
        sums[:, column] = np.bincount(groups, numbers, size)
    return sums
