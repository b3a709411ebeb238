"""Counts by time. They stay in Redis: no serving process reads them.

A *bucket* is a cell's sums for a minute, for an hour once that is some hours old, and for all that is over
30 days old. No bucket reaches across the edge of a cut, so a cut's counts stay apart however old they get,
and a cell's totals are always the sum of its buckets outside the cuts.

One block's buckets of one minute or hour are a field, and the fields of one *period* are a Redis hash: an
hour of minutes, a day of hours, or all that is older.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from worker.bandit.evidence import Floats, Ints
from worker.bandit.groups import run_starts
from worker.store.counts import CELLS_A_BLOCK
from worker.store.cuts import CutEdges
from worker.store.journal import DELTA, Rows, concatenate, merged, merged_by, pack, unpack
from worker.store.lease import Lease
from worker.store.session import Session, hdel, hset

MINUTE, HOUR, DAY = 60, 3600, 86400
FOREVER = 1 << 32
_SPAN_OF_WIDTH = {MINUTE: HOUR, HOUR: DAY, FOREVER: FOREVER}


class Ages(NamedTuple):
    """Which width of bucket each moment belongs in."""

    hours_from: int
    minutes_from: int
    latest: int  # what is dated later than this counts as undated

    @classmethod
    def at(cls, now: float, window: float) -> "Ages":
        """Minutes are kept for the window (an hour to a day) and an hour more, hours for 30 days."""
        minutes_from = int(now - min(max(window, HOUR), DAY) - HOUR) // HOUR * HOUR
        return cls(int(now - 30 * DAY) // DAY * DAY, minutes_from, int(now) + DAY)

    def widths(self, seconds: Ints) -> Ints:
        return np.where(
            seconds >= self.minutes_from, MINUTE, np.where(seconds >= self.hours_from, HOUR, FOREVER)
        )


class Period(NamedTuple):
    width: int
    start: int

    def __str__(self) -> str:
        return f"history:{self.width}:{self.start}"

    def is_due(self, ages: Ages) -> bool:
        """Whether its buckets now belong in wider ones."""
        return int(ages.widths(np.array(self.start))) > self.width

    def fields(self, blocks: Sequence[int]) -> list[bytes]:
        starts = np.arange(self.start, self.start + _SPAN_OF_WIDTH[self.width], self.width)
        return _fields((starts[:, None] << 32 | blocks).ravel())


def periods(session: Session) -> list[Period]:
    return sorted(Period(*map(int, name.split(":")[1:])) for name in session.read("periods"))


def into_buckets(deltas: Rows, ages: Ages, cuts: CutEdges) -> Rows:
    """The same sums, with one row for each bucket and dated by its start."""
    rows = deltas.copy()
    rows["second"] *= rows["second"] <= ages.latest
    rows["second"] = np.maximum(field_ids(rows, ages) >> 32, cuts.locate(rows)[0])
    return merged(rows)


def middles(buckets: Rows, widths: Ints | int, now: float) -> Floats:
    """When the impressions of these minutes or hours are taken to have been."""
    starts = buckets["second"].astype(np.intp)
    seconds: Floats = (starts + np.minimum(starts + widths, now)) // 2
    return seconds


def field_ids(buckets: Rows, ages: Ages) -> Ints:
    """The start of each row's minute or hour, and its block, as one number."""
    seconds = buckets["second"].astype(np.intp)
    ids: Ints = (seconds - seconds % ages.widths(seconds)) << 32 | buckets["cell"] // CELLS_A_BLOCK
    return ids


def add(lease: Lease, buckets: Rows, ages: Ages) -> None:
    """Stages the writes that add the rows of `into_buckets`."""
    ids, homes = np.unique(field_ids(buckets, ages), return_inverse=True)
    pieces = list(_by_period(ids, ages))
    stored = [
        unpack([value], DELTA)
        for period, some in pieces
        for value in lease.session.hmget(lease.keys[str(period)], _fields(ids[some]))
    ]
    rows = concatenate([buckets, *stored], DELTA)
    homes = np.append(homes, np.repeat(np.arange(len(ids)), list(map(len, stored))))
    rows, keys = merged_by(
        rows, (homes * CELLS_A_BLOCK + rows["cell"] % CELLS_A_BLOCK) << 32 | rows["second"]
    )
    is_kept = rows["sums"].any(1)
    rows, homes = rows.compress(is_kept), (keys[is_kept] >> 32) // CELLS_A_BLOCK
    values = [
        pack(rows[start:end]) for start, end in pairwise(homes.searchsorted(range(len(ids) + 1)).tolist())
    ]
    for period, some in pieces:
        lease.writes += hset(lease.keys[str(period)], _fields(ids[some]), values[some])
        lease.writes.append(("HSET", lease.keys["periods"], str(period), ""))


def read(session: Session, blocks: Sequence[int]) -> Iterator[tuple[Period, Rows]]:
    """All the buckets of these blocks."""
    for period in periods(session):
        yield period, unpack(session.hmget(session.keys[str(period)], period.fields(blocks)), DELTA)


def delete(lease: Lease, cells: Ints) -> None:
    """The other cells of their blocks keep their buckets."""
    for period in periods(lease.session):
        key, fields = lease.keys[str(period)], period.fields(np.unique(cells // CELLS_A_BLOCK).tolist())
        for field, value in zip(fields, lease.session.hmget(key, fields), strict=True):
            if value is not None:
                rows = unpack([value], DELTA)
                left = pack(rows.compress(~np.isin(rows["cell"], cells)))
                lease.writes.append(("HSET", key, field, left) if left else ("HDEL", key, field))


def widen(lease: Lease, period: Period, cursor: bytes, ages: Ages, cuts: CutEdges) -> bytes:
    """Moves some of a due period's buckets into wider ones. Returns the next cursor; b"0" at the end."""
    if not period.is_due(ages):  # the window has grown since, or the clock has gone back
        return b"0"
    key = lease.keys[str(period)]
    cursor, page = lease.session.call("HSCAN", key, cursor, "COUNT", 250)
    found = dict(zip(page[::2], page[1::2], strict=True))
    add(lease, into_buckets(unpack(found.values(), DELTA), ages, cuts), ages)
    lease.writes += hdel(key, list(found))
    if lease.session.call("HLEN", key) == len(found):
        lease.writes += hdel(lease.keys["periods"], [str(period)])
    lease.commit()
    return bytes(cursor)


def _fields(ids: Ints) -> list[bytes]:
    return list(ids.astype("<i8").view("V8").tolist())


def _by_period(ids: Ints, ages: Ages) -> Iterator[tuple[Period, slice]]:
    """The ids must be in order."""
    starts = ids >> 32
    widths = ages.widths(starts)
    starts = starts - starts % np.where(widths == MINUTE, HOUR, DAY)
    for first, end in pairwise([*np.flatnonzero(run_starts(starts, widths)).tolist(), len(ids)]):
        yield Period(int(widths[first]), int(starts[first])), slice(first, end)
