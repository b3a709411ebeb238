"""One experiment of format 1 as blocks, pages and history.

A field of its `rows` and `hours` hashes is a letter and two numbers. Its value is doubles, or names:

    n CELL 0      arm, segment and group, with the byte 255 between them
    t CELL 0      impressions, reward sum and sum of squares
    h CELL START  the same for one hour
    m CELL START  the same for one minute, its impressions with a decision id, and two sums of their times
    s CELL 0      selections, as a block has them
    d BIN 0       rewarded decisions with that delay

Cells are numbered from 0 within the experiment. They keep their order, so the join state can still name them.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from worker.bandit.delay import BINS
from worker.bandit.evidence import Floats, Ints
from worker.schema.definitions import Record
from worker.store import history
from worker.store.admission import PLACE_SECONDS
from worker.store.counts import CELLS_A_BLOCK, TOTALS, Counts
from worker.store.cuts import CutEdges
from worker.store.history import DAY, HOUR, MINUTE, Ages
from worker.store.journal import DELTA, Rows, concatenate, deltas_of
from worker.store.names import Named, Page

_FIELD = np.dtype([("kind", "S1"), ("number", "<u4"), ("start", "<u4")])
_DOUBLES = {b"t": 3, b"h": 3, b"m": 6, b"s": 4, b"d": 1}
_BUCKETS_A_PIECE = 2000
# How long a cell keeps its number: one with counts as if its last event had just come, and one without.
_KEPT, _KEPT_FOR_SELECTIONS = 39 * DAY, DAY


class _Table(NamedTuple):
    """The rows of one kind, in order of number and start."""

    numbers: Ints
    starts: Ints
    values: Floats

    def between(self, first: int, end: int) -> "_Table":
        """Those with these numbers, which are then counted from the first."""
        some = slice(*self.numbers.searchsorted([first, end]))
        return _Table(self.numbers[some] - first, self.starts[some], self.values[some])

    def by_number(self, size: int) -> Floats:
        table = np.zeros((size, self.values.shape[1]))
        np.add.at(table, self.numbers, self.values)
        return table


class Piece(NamedTuple):
    """Some blocks that follow each other, few enough for one transaction."""

    pages: list[Page]
    blocks: Rows
    buckets: Rows  # for `history.add`, but for their cells, which are counted from the piece's first


class OldExperiment:
    def __init__(self, name: str, record: Record) -> None:
        self.name, self._record = name, record
        self._names: dict[int, bytes] = {}
        self._read: dict[bytes, list[tuple[Rows, Floats]]] = defaultdict(list)

    def add(self, page: dict[bytes, bytes]) -> None:
        """Takes in a page of `rows` or `hours`."""
        fields = np.frombuffer(b"".join(page), _FIELD)
        for kind in set(fields["kind"].tolist()):
            is_wanted = fields["kind"] == kind
            some, values = fields[is_wanted], compress(page.values(), is_wanted.tolist())
            if kind == b"n":
                self._names.update(zip(some["number"].tolist(), values, strict=True))
            else:
                self._read[kind].append((some, np.frombuffer(b"".join(values), "<f8").reshape(len(some), -1)))

    def pieces(self, ages: Ages, now: int) -> Iterator[Piece]:
        tables = {kind: self._table(kind) for kind in _DOUBLES}
        delays = tables.pop(b"d").by_number(BINS)[:, 0]
        # Only minutes say how many impressions had a decision id. Older ones are taken to be alike.
        shown, _, _, joined = tables[b"m"].values[:, :4].sum(0)
        joined_share = joined / shown if joined and shown else float(delays.any())
        blocks = max(self._names, default=-1) // CELLS_A_BLOCK + 1
        firsts = np.arange(blocks) * CELLS_A_BLOCK
        work = firsts + sum(tables[kind].numbers.searchsorted(firsts) for kind in (b"m", b"h"))
        edges = firsts[np.diff(work // _BUCKETS_A_PIECE, prepend=-1) > 0].tolist()
        for first, end in pairwise([*edges, blocks * CELLS_A_BLOCK]):
            some = {kind: table.between(first, end) for kind, table in tables.items()}
            piece = self._piece(some, range(first, end), joined_share, ages, now)
            if not first:
                piece.blocks["delays"][0] = delays
            yield piece

    def _table(self, kind: bytes) -> _Table:
        """A scan may have given a field twice."""
        nothing = (np.zeros(0, _FIELD), np.zeros((0, _DOUBLES[kind])))
        fields, values = map(np.concatenate, zip(nothing, *self._read.pop(kind, ()), strict=True))
        ids, order = np.unique(fields["number"].astype(np.intp) << 32 | fields["start"], return_index=True)
        return _Table(ids >> 32, ids & 0xFFFFFFFF, values[order])

    def _piece(
        self, tables: dict[bytes, _Table], cells: range, joined_share: float, ages: Ages, now: int
    ) -> Piece:
        size, blocks = len(cells), len(cells) // CELLS_A_BLOCK
        cuts = CutEdges()
        cuts.set(self.name, self._record.cuts, range(blocks))
        totals = tables[b"t"].by_number(size)
        buckets, widths = self._buckets(tables, totals, joined_share)
        # Format 1 took a cut's buckets out of the totals some time after the cut. These are still in them.
        is_cut = cuts.locate(buckets)[1]
        np.subtract.at(totals, buckets["cell"][is_cut], buckets["sums"][is_cut, TOTALS])

        counts, counted = Counts(), buckets.copy()
        counts.reserve(blocks)
        counted["second"] = history.middles(buckets, widths, now)
        counts.add(counted[~is_cut], now, np.full(blocks, self._record.half_life))
        counts.blocks["sums"][..., TOTALS] = totals.reshape(blocks, CELLS_A_BLOCK, -1)
        counts.blocks["selections"] = tables[b"s"].by_number(size).reshape(blocks, CELLS_A_BLOCK, -1)

        # A cell without totals has only been selected, unless all its impressions fell into a cut.
        counted_until = np.full(size, int(bool(self._record.cuts)))
        counted_until[tables[b"t"].numbers] = 1
        dated = buckets[widths > 0]
        np.maximum.at(counted_until, dated["cell"], np.minimum(dated["second"], now) + PLACE_SECONDS)
        pages = self._pages(cells, counted_until.tolist(), now)
        return Piece(pages, counts.blocks, history.into_buckets(buckets, ages, cuts))

    def _buckets(self, tables: dict[bytes, _Table], totals: Floats, joined_share: float) -> tuple[Rows, Ints]:
        """Buckets that add up to the totals, and their widths. What is in no minute or hour gets second 0."""
        minutes, hours = tables[b"m"], tables[b"h"]
        rest = totals - minutes.by_number(len(totals))[:, TOTALS] - hours.by_number(len(totals))
        rest[abs(rest) <= 1e-12 * abs(totals)] = 0  # rounding errors
        old = np.flatnonzero(rest.any(1))
        # An hour that a cut covers only in part was made of the minutes outside the cut.
        starts = hours.starts.copy()
        for start, end in sorted(self._record.cuts):
            starts[(start <= starts) & (starts < end) & (end < hours.starts + HOUR)] = end
        parts = [
            deltas_of(minutes.numbers, minutes.starts * 1000, *minutes.values[:, :4].T),
            deltas_of(hours.numbers, starts * 1000, *hours.values.T, hours.values[:, 0] * joined_share),
            deltas_of(old, 0 * old, *rest[old].T, rest[old, 0] * joined_share),
        ]
        return concatenate(parts, DELTA), np.repeat([MINUTE, HOUR, 0], list(map(len, parts)))

    def _pages(self, cells: range, counted_until: list[int], now: int) -> list[Page]:
        def named(cell: int, until: int) -> Named | None:
            if cell not in self._names:
                return None
            arm, segment, group = (part.decode() for part in self._names[cell].split(b"\xff"))
            return Named(arm, segment, group, until, now + (_KEPT if until else _KEPT_FOR_SELECTIONS))

        record, found = self._record, tuple(map(named, cells, counted_until))
        return [
            Page(self.name, record.purge, record.counting_rules, found[at : at + CELLS_A_BLOCK])
            for at in range(0, len(found), CELLS_A_BLOCK)
        ]
