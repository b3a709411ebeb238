"""One experiment's counts, as this process last read them from the store."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from worker.bandit.delay import BINS
from worker.bandit.evidence import Floats, Ints
from worker.bandit.history import Buckets
from worker.store.rows import Rows


class Names(dict[str, int]):
    """Gives each name the next number. `listed` is the way back."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.listed: list[str] = []
        for name in names:
            self.add(name)

    def add(self, name: str) -> int:
        if name not in self:
            self[name] = len(self.listed)
            self.listed.append(name)
        return self[name]


def _grown(table: Any, rows: int) -> Any:
    missing = rows - len(table)
    return (
        np.concatenate([table, np.zeros((missing, *table.shape[1:]), table.dtype)]) if missing > 0 else table
    )


class Tally:
    def __init__(self) -> None:
        self.arms, self.segments = Names(), Names([""])
        # By cell: its arm, segment and whether it is of the holdout; then the store's `t` and `s` rows.
        self.cells: Ints = np.zeros((0, 3), np.intp)
        self.totals: Floats = np.zeros((0, 3))
        self.selections: Floats = np.zeros((0, 4))
        self.delays: Floats = np.zeros(BINS)
        # By bucket: the columns of `Buckets`.
        self._buckets: Floats = np.zeros((0, len(Buckets._fields)))
        # Rows that go into it when it is next asked for: only late rewards and a half-life need it.
        self._new_buckets: dict[bytes, bytes] = {}
        self._bucket_rows: dict[tuple[int, int, int], int] = {}

    def add(self, rows: Rows) -> set[str]:
        """Takes in rows, each of which replaces what was known of it. Returns the segments they are in."""
        if b"n" in rows:
            names = rows.names()
            self.cells, self.totals, self.selections = (
                _grown(table, max(names) + 1) for table in (self.cells, self.totals, self.selections)
            )
            self.cells[list(names)] = [
                (self.arms.add(arm), self.segments.add(segment), bool(group))
                for arm, segment, group in names.values()
            ]
        touched: set[int] = set()
        for kind, table in ((b"t", self.totals), (b"s", self.selections)):
            if kind in rows:
                cells, _, values = rows.numbers(kind)
                table[cells] = values
                touched.update(self.cells[cells, 1].tolist())
        if b"d" in rows:
            bins, _, values = rows.numbers(b"d")
            self.delays[bins] = values[:, 0]
        if b"m" in rows or b"h" in rows:
            self._new_buckets.update(rows.only(b"mh"))
        return {self.segments.listed[segment] for segment in touched}

    @property
    def buckets(self) -> Buckets:
        if self._new_buckets:
            rows, self._new_buckets = Rows.of([self._new_buckets]), {}
            for kind, width in ((b"m", 60), (b"h", 3600)):
                if kind in rows:
                    self._add_buckets(width, *rows.numbers(kind))
        cell, *rest = self._buckets[: len(self._bucket_rows)].T
        return Buckets(cell.astype(np.intp), *rest)

    def _add_buckets(self, width: int, cells: Ints, starts: Ints, values: Floats) -> None:
        known = self._bucket_rows
        keys = zip(cells.tolist(), starts.tolist(), strict=True)
        rows = [known.setdefault((cell, start, width), len(known)) for cell, start in keys]
        if len(known) > len(self._buckets):
            self._buckets = _grown(self._buckets, len(known) * 5 // 4)
        self._buckets[rows, : 3 + values.shape[1]] = np.column_stack(
            [cells, starts, 0 * cells + width, values]
        )

    def in_segment(self, segment: str) -> Ints:
        """The cells of one segment; "" is that of the events which name none."""
        return np.flatnonzero(self.cells[:, 1] == self.segments.get(segment, -1))

    def by_arm(self, values: Floats, cells: Ints | slice = slice(None)) -> Floats:
        """Adds up some cells' values by arm: (C, N) to (K, N)."""
        arms, sums = self.cells[cells, 0], np.empty((len(self.arms), values.shape[1]))
        for column, numbers in enumerate(values[cells].T):
            sums[:, column] = np.bincount(arms, numbers, len(sums))
        return sums
