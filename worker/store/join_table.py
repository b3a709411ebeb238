"""The join state: the reports of recent decisions, as a linear hash table inside one Redis hash.

Each field of the hash is a *bucket*: a dozen rows of 20 bytes end to end. So a decision needs no key or
field of its own. Rows that have expired are left out whenever their bucket is written, and a sweep visits
the buckets that no event does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker.bandit.evidence import Bools, Ints
from worker.bandit.groups import run_starts
from worker.store import bulk
from worker.store.join import REPORT, Reports
from worker.store.journal import Rows, concatenate
from worker.store.lease import Lease
from worker.store.session import hset_all

ROW = np.dtype(
    [
        ("key", "<u8"),  # its low bits choose the bucket
        ("retained_from", "<u4"),
        ("value", "<u4"),  # an impression's cell, or a reward as a 32-bit float
        ("bits", "<u4"),  # how many milliseconds before the end of that second the report is dated; and flags
    ]
)
_AGE = (1 << 26) - 1
_REWARD, _FIRST, _WAITING = 1 << 26, 1 << 27, 1 << 28
# The impression was written by format 1, and its cell is counted from its experiment's first cell.
_MIGRATED = 1 << 29
# The row is no report. It holds in `value` what did not fit in the report before it, and its other bits say
# what that is: the second of a time too far from `retained_from`, whose millisecond is then the report's age;
# or the low half of a 64-bit reward, whose high half is then the report's `value`.
_EXTENSION = 1 << 31
_SECOND, _LOW_HALF = _EXTENSION | 0, _EXTENSION | 1

_SMALLEST = 64  # buckets
_MOST_ROWS, _FEWEST_ROWS = 12, 9  # in an average bucket
_STEP = 2000  # buckets that one transaction sweeps, adds or removes
_PASSES_A_WINDOW = 4
_FILTER_BITS = 18


def encode(reports: Reports, is_migrated: bool = False) -> Rows:
    rows, is_reward, times = np.empty(len(reports), ROW), reports["is_reward"], reports["time"]
    rows["key"], rows["retained_from"] = reports["key"], reports["retained_from"]
    ages = _end_of_second(rows) - times
    far = np.flatnonzero((ages < 0) | (ages > _AGE))
    ages[far] = times[far] % 1000
    rows["bits"] = (
        ages + _REWARD * is_reward + _FIRST * reports["is_first"] + _WAITING * reports["is_waiting"]
    )
    if is_migrated:
        rows["bits"][~is_reward] |= _MIGRATED
    rounded = reports["reward"].astype("<f4")
    rows["value"] = np.where(is_reward, rounded.view("<u4"), reports["cell"])
    inexact = np.flatnonzero(rounded != reports["reward"])
    low_halves, rows["value"][inexact] = reports["reward"][inexact].view("<u4").reshape(-1, 2).T
    if not len(extended := np.append(far, inexact)):
        return rows
    extensions = rows.take(extended)
    extensions["value"] = np.append(times[far] // 1000, low_halves)
    extensions["bits"] = np.repeat([_SECOND, _LOW_HALF], [len(far), len(inexact)])
    return np.insert(rows, extended + 1, extensions)


def decode(stored: Rows, first_cells: Callable[[NDArray[np.uint64]], Ints]) -> Reports:
    """`first_cells` says, for the keys of migrated rows, where their experiments' cells begin."""
    is_report = stored["bits"] < _EXTENSION
    rows, report_of = stored.compress(is_report), is_report.cumsum() - 1
    reports, bits, values = np.zeros(len(rows), REPORT), rows["bits"], rows["value"]
    reports["key"], reports["retained_from"] = rows["key"], rows["retained_from"]
    reports["time"] = _end_of_second(rows) - (bits & _AGE)
    for name, flag in (("is_reward", _REWARD), ("is_first", _FIRST), ("is_waiting", _WAITING)):
        reports[name] = bits & flag
    is_reward = reports["is_reward"]
    reports["cell"] = values * ~is_reward
    if len(migrated := np.flatnonzero(bits & _MIGRATED)):
        reports["cell"][migrated] = values[migrated] + first_cells(rows["key"][migrated])

    is_second, is_low_half = stored["bits"] == _SECOND, stored["bits"] == _LOW_HALF
    far, inexact = report_of[is_second], report_of[is_low_half]
    reports["time"][far] = stored["value"][is_second] * np.int64(1000) + (bits[far] & _AGE)
    is_rounded = is_reward.copy()
    is_rounded[inexact] = False
    reports["reward"][is_rounded] = values[is_rounded].view("<f4")
    reports["reward"][inexact] = np.column_stack([stored["value"][is_low_half], values[inexact]]).view("<f8")[
        :, 0
    ]
    return reports


def _end_of_second(rows: Rows) -> Ints:
    milliseconds: Ints = rows["retained_from"] * np.int64(1000) + 999
    return milliseconds


def _bucket_of(keys: NDArray[Any], size: int) -> NDArray[np.uint32]:
    """Buckets are split one at a time, in order. One that has been split uses one more bit of the key."""
    half = 1 << size.bit_length() - 1
    buckets = keys.astype(np.uint32) & np.uint32(2 * half - 1)
    buckets -= (buckets >= size) * np.uint32(half)
    return buckets


def _is_among(keys: NDArray[np.uint64], wanted: NDArray[np.uint64]) -> Bools:
    """`np.isin`, several times as fast where few keys are wanted: most fail a look at their high bits."""
    may_be = np.zeros(1 << _FILTER_BITS, bool)
    may_be[(wanted >> 64 - _FILTER_BITS).view(np.intp)] = True
    found: Bools = may_be[(keys >> 64 - _FILTER_BITS).view(np.intp)]
    candidates, wanted = keys[found], np.sort(wanted)
    found[found] = wanted.take(wanted.searchsorted(candidates), mode="clip") == candidates
    return found


class JoinTable:
    """One transaction's work on the table: `take` some decisions out, then `put` them back."""

    def __init__(self, lease: Lease, horizon: int, window: float) -> None:
        """Rows retained from before `horizon`, a Unix second, are freed."""
        self._lease, self._horizon, self._window = lease, horizon, window
        self._size, self._count, self._decisions, self._cursor, self._swept_to, self._owed = (
            int(lease.meta.get(f"join_{name}", 0))
            for name in ("size", "rows", "decisions", "cursor", "swept_to", "owed")
        )
        self._size = self._new_size = max(self._size, _SMALLEST)
        self._buckets: NDArray[Any] = np.zeros(0, np.uint32)
        self._rows = self._taken = np.zeros(0, ROW)
        self._is_kept: Bools = np.zeros(0, bool)

    @property
    def has_work(self) -> bool:
        """Whether another transaction would sweep or resize, even without events."""
        return self._owed > 0 or self._wanted_size(self._count) != self._new_size

    def take(self, keys: NDArray[np.uint64]) -> Rows:
        """The rows of these decisions. It also reads the buckets that are to be swept, split or merged."""
        size = self._size
        self._new_size = min(max(self._wanted_size(self._count + len(keys)), size - _STEP), size + _STEP)
        smaller, larger = sorted((size, self._new_size))
        resized = np.arange(smaller, larger, dtype=np.uint32)
        wanted = [_bucket_of(keys, size), resized, _bucket_of(resized, smaller), self._sweep(len(keys))]
        buckets = np.sort(np.concatenate(wanted))
        self._buckets = buckets[run_starts(buckets)]
        if len(buckets):
            (values,) = self._lease.session.pipeline(
                bulk.command("HMGET", self._lease.keys["joins"], self._buckets)
            )
            self._rows = np.frombuffer(b"".join(filter(None, values)), ROW)
        self._is_kept = ~_is_among(self._rows["key"], keys)
        self._taken = self._rows.compress(~self._is_kept)
        return self._taken

    def put(self, rows: Rows) -> int:
        """Stages the writes. Returns how many freed decisions had a reward that found no impression."""
        is_expired = self._is_kept & (self._rows["retained_from"] < self._horizon)
        freed = self._rows["bits"][is_expired]
        self._count += len(rows) - len(self._taken) - len(freed)
        self._decisions += _flagged(rows["bits"], _FIRST) - _flagged(self._taken["bits"], _FIRST)
        self._decisions -= _flagged(freed, _FIRST)
        if len(rows) or len(freed) or self._new_size != self._size:
            is_kept = np.concatenate([self._is_kept & ~is_expired, np.ones(len(rows), bool)])
            self._write(concatenate([self._rows, rows], ROW), np.flatnonzero(is_kept))
        state = {
            "size": self._new_size,
            "rows": self._count,
            "decisions": self._decisions,
            "cursor": self._cursor,
            "swept_to": self._swept_to,
            "owed": self._owed,
        }
        self._lease.writes += hset_all(self._lease.keys["meta"], {f"join_{k}": v for k, v in state.items()})
        return _flagged(freed, _WAITING)

    def _wanted_size(self, rows: int) -> int:
        return max(min(self._new_size, rows // _FEWEST_ROWS), -(-rows // _MOST_ROWS), _SMALLEST)

    def _sweep(self, events: int) -> NDArray[np.uint32]:
        """The sweep owes some passes over the table for each window that the horizon moves.

        Each event rewrites a bucket too, and so pays for one, up to half a window ahead. Under steady
        traffic nothing is left to sweep.
        """
        size = self._size
        if due := int(size * max(self._horizon - self._swept_to, 0) * _PASSES_A_WINDOW / self._window):
            self._owed, self._swept_to = min(self._owed + due, size), self._horizon
        self._owed = max(self._owed - events, -size * _PASSES_A_WINDOW // 2) if self._count else 0
        step = max(min(self._owed, _STEP, size), 0)
        buckets = (self._cursor + np.arange(step)) % size
        self._cursor, self._owed = (self._cursor + step) % size, self._owed - step
        return buckets.astype(np.uint32)

    def _write(self, rows: Rows, kept: Ints) -> None:
        """The sort is stable, so that an extension stays behind its report."""
        homes = _bucket_of(rows["key"], self._new_size)[kept]
        order = homes.argsort(kind="stable")
        data = rows.take(kept[order]).tobytes()
        ends = homes[order].searchsorted(self._buckets, side="right") * ROW.itemsize
        starts = np.concatenate([[0], ends[:-1]])
        is_empty, key = starts == ends, self._lease.keys["joins"]
        if not is_empty.all():
            self._lease.writes.append(
                bulk.hset(key, self._buckets[~is_empty], data, starts[~is_empty], ends[~is_empty])
            )
        if is_empty.any():
            self._lease.writes.append(bulk.command("HDEL", key, self._buckets[is_empty]))


def _flagged(bits: NDArray[np.uint32], flag: int) -> int:
    return int(np.count_nonzero(bits & flag))
