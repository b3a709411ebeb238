"""The join: from the reports of decisions to what the decisions count for. It knows nothing of Redis.

What a decision counts for depends only on the set of its reports, so their order cannot matter. A batch
changes the counts by the outcome with its reports less the outcome without them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.bandit.delay import delay_bins
from worker.bandit.evidence import Bools, Floats, Ints
from worker.bandit.groups import run_starts
from worker.schema.timestamps import UNDATED
from worker.store.journal import DELAY, Rows, deltas_of

# One impression or reward of a decision.
REPORT = np.dtype(
    [
        ("key", "u8"),  # the hash of the experiment and the decision id
        ("time", "i8"),  # milliseconds
        ("reward", "f8"),
        ("cell", "u4"),  # of an impression
        ("retained_from", "u4"),  # the second from which the report is kept for a window
        ("is_reward", "?"),
        ("is_first", "?"),  # of its decision, in the store
        ("is_waiting", "?"),  # on that first report: the decision has a reward without an impression
    ],
    align=True,
)
Reports = NDArray[Any]
WindowAt = Callable[[Ints], Ints]  # the windows of impressions by their times, all in milliseconds
MOST_REPORTS = 12  # of one decision: an id that is reported without end must not grow without end


class Joined(NamedTuple):
    reports: Reports  # to be stored in place of the old ones, each decision's together
    deltas: Rows
    delays: Rows
    counters: dict[str, int]


class _Outcome(NamedTuple):
    """By report. An impression that counts *opens* a window, and owns the reports inside it."""

    owner: Ints  # -1 for a report in no window
    opens: Bools
    best: Ints  # of an impression that opens a window: its largest reward, or -1
    earned: Floats
    duplicates: int
    conflicts: int


def join(stored: Reports, new: Reports, window_at: WindowAt, name_of: Callable[[int], Any]) -> Joined:
    """`stored` holds all the earlier reports of the decisions in `new`. `name_of` gives a cell's names."""
    reports = np.concatenate([stored, new])
    order = _order(reports, name_of)
    reports, was_stored = reports.take(order), order < len(stored)
    is_first = run_starts(reports["key"])
    decision = is_first.cumsum() - 1
    before, after = (
        _outcome(reports, decision, rows, window_at)
        for rows in (np.flatnonzero(was_stored), np.arange(len(reports)))
    )

    changed = np.flatnonzero((after.opens != before.opens) | (after.earned != before.earned))
    shown = after.opens[changed].astype(float) - before.opens[changed]
    earned, had = after.earned[changed], before.earned[changed]
    deltas = deltas_of(
        reports["cell"][changed], reports["time"][changed], shown, earned - had, earned**2 - had**2, shown
    )
    is_moved = after.best != before.best
    delays = np.concatenate([_delays(reports, after, is_moved, 1), _delays(reports, before, is_moved, -1)])

    starts = np.flatnonzero(is_first)
    is_waiting = np.bincount(decision[reports["is_reward"] & (after.owner < 0)], minlength=len(starts)) > 0
    counters = {
        # An earlier impression can turn a duplicate into a conflict, but a counter must not fall.
        "duplicates": max(after.duplicates - before.duplicates, 0),
        "conflicts": max(after.conflicts - before.conflicts, 0),
        "waiting": int(is_waiting.sum() - stored["is_waiting"].sum()),
    }
    # A decision's reports are freed together.
    reports["retained_from"] = np.maximum.reduceat(reports["retained_from"], starts)[decision]
    if np.diff(starts, append=len(reports)).max() > MOST_REPORTS:
        kept = _most_telling(reports, decision, starts, after)
        reports, decision = reports.take(kept), decision[kept]
        is_first = run_starts(decision)
    reports["is_first"], reports["is_waiting"] = is_first, is_first & is_waiting[decision]
    return Joined(reports, deltas, delays, counters)


def _order(reports: Reports, name_of: Callable[[int], Any]) -> Ints:
    """By decision and time, the undated last. Impressions of one moment go by their arms' names."""
    keys, times, is_reward = reports["key"], reports["time"], reports["is_reward"]
    order = keys.argsort()
    # Most decisions have one report. Only the others need more than their key.
    is_alone = run_starts(keys[order])
    is_alone[:-1] &= is_alone[1:]
    shared = order[~is_alone]
    moments = np.where(times[shared] == UNDATED, 2**61, times[shared]) * 2 + is_reward[shared]
    by_time = np.lexsort((moments, keys[shared]))
    shared, moments = shared[by_time], moments[by_time]
    cells = reports["cell"][shared]
    if (run_starts(cells) & ~run_starts(keys[shared], moments) & ~is_reward[shared]).any():
        shown = sorted(set(cells[~is_reward[shared]].tolist()), key=name_of)
        rank = {cell: rank for rank, cell in enumerate(shown)}
        ranks = np.array([rank.get(cell, 0) for cell in cells.tolist()])
        shared = shared[np.lexsort((ranks, moments, keys[shared]))]
    order[~is_alone] = shared
    return order


def _outcome(reports: Reports, decision: Ints, rows: Ints, window_at: WindowAt) -> _Outcome:
    """What the reports in `rows` count for.

    A decision's earliest impression opens a window, and its first impression after that window opens
    another. A reward goes to the earliest window that holds it. An undated report is in any window.
    """
    times, rewards, is_reward = reports["time"], reports["reward"], reports["is_reward"]
    owner, left = np.full(len(reports), -1), rows
    while len(shown := left[~is_reward[left]]):
        earliest = shown[run_starts(decision[shown])]
        opener_of = np.full(decision[-1] + 1, -1)
        opener_of[decision[earliest]] = earliest
        left = left[opener_of[decision[left]] >= 0]
        opener = opener_of[decision[left]]
        gap, window = _gaps(times[opener], times[left]), window_at(times[opener])
        is_inside = abs(gap) <= window
        owner[left[is_inside]] = opener[is_inside]
        left = left[gap > window]
    opens = owner == np.arange(len(reports))

    paid = np.flatnonzero(is_reward & (owner >= 0))
    paid = paid[np.lexsort((-rewards[paid], owner[paid]))]
    largest = paid[run_starts(owner[paid])]
    best, earned = np.full(len(reports), -1), np.zeros(len(reports))
    best[owner[largest]], earned[owner[largest]] = largest, rewards[largest]

    repeats = np.flatnonzero(~is_reward & (owner >= 0) & ~opens)
    conflicts = np.count_nonzero(reports["cell"][repeats] != reports["cell"][owner[repeats]])
    unmatched = rows[is_reward[rows] & (owner[rows] < 0)]
    repeated_rewards = len(paid) - len(largest) + np.count_nonzero(~run_starts(decision[unmatched]))
    return _Outcome(
        owner, opens, best, earned, int(len(repeats) - conflicts + repeated_rewards), int(conflicts)
    )


def _gaps(earlier: Ints, later: Ints) -> Ints:
    return np.where((earlier == UNDATED) | (later == UNDATED), 0, later - earlier)


def _delays(reports: Reports, outcome: _Outcome, wanted: Bools, sign: int) -> Rows:
    """How long the rewards of the `wanted` impressions took."""
    shown = np.flatnonzero(wanted & (outcome.earned != 0))
    delays = np.empty(len(shown), DELAY)
    delays["cell"], delays["count"] = reports["cell"][shown], sign
    delays["bin"] = delay_bins(_gaps(reports["time"][shown], reports["time"][outcome.best[shown]]) / 1000)
    return delays


def _most_telling(reports: Reports, decision: Ints, starts: Ints, outcome: _Outcome) -> Ints:
    """The rows to keep. Repeated impressions go first, then the smallest rewards, then the oldest."""
    worth = np.where(reports["is_reward"], reports["reward"], -np.inf)
    worth[outcome.opens] = worth[outcome.best[outcome.best >= 0]] = np.inf
    order = np.lexsort((-reports["time"], -worth, decision))
    return np.sort(order[np.arange(len(order)) - starts[decision] < MOST_REPORTS])
