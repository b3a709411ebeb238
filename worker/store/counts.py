"""A shard's running sums, and how the journal changes them. The fold and the serving processes share this.

Cells are numbered through the whole shard, in *blocks* of 32 that each belong to one experiment. A block
has a fixed size however old it is, and is stored as it lies in memory.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from worker.bandit.delay import BINS, TIME_SCALES, recency_at
from worker.bandit.evidence import Floats, Ints
from worker.bandit.history import OLDEST
from worker.store.journal import DELAY, DELTA, Appended, Rows, concatenate, unpack
from worker.store.session import Session

CELLS_A_BLOCK = 32
# The columns of a cell's sums: impressions, reward sum and sum of squares; the same three, faded by the
# experiment's half-life; and the recency of the joined impressions (see `bandit.delay`).
TOTALS, FADED, RECENCY = slice(0, 3), slice(3, 6), slice(6, 6 + len(TIME_SCALES))
BLOCK = np.dtype(
    [
        ("applied", "<u8"),  # the block holds every journal entry up to this id
        ("as_of", "<f8"),  # the moment to which the sums are faded
        ("delays", "<f8", BINS),
        ("sums", "<f8", (CELLS_A_BLOCK, RECENCY.stop)),
        # Selections; and the outstanding ones, their mark and when they were written (see `bandit.pending`).
        ("selections", "<f8", (CELLS_A_BLOCK, 4)),
    ]
)
_BLOCKS_AT_ONCE = 250


def fading(ages: Floats, half_lives: Floats | float) -> Floats:
    """For each age, what is left of each column of the sums."""
    left = np.ones((len(ages), RECENCY.stop))
    left[:, FADED] = np.exp2(-ages / half_lives)[:, None]
    left[:, RECENCY] = recency_at(ages)
    return left


def cells_in(blocks: Iterable[int]) -> Ints:
    return (np.fromiter(blocks, np.intp)[:, None] * CELLS_A_BLOCK + np.arange(CELLS_A_BLOCK)).ravel()


def cells_of(entries: list[Appended]) -> Ints:
    """The cells that the entries change; one may come several times."""
    cells = [rows["cell"] for each in entries for rows in (each.deltas, each.delays, each.selections)]
    for each in entries:
        if each.entry.recounted or each.entry.freed:
            cells += [cells_in(each.entry.recounted), np.array(each.entry.freed, np.intp)]
    return np.concatenate([np.zeros(0, np.intp), *cells])


def blocks_of(entries: list[Appended]) -> Ints:
    return np.flatnonzero(np.bincount(cells_of(entries) // CELLS_A_BLOCK))


class Counts:
    def __init__(self) -> None:
        self.blocks = np.zeros(0, BLOCK)
        self.newest = 0  # the latest entry that any block holds

    def reserve(self, size: int) -> None:
        """Makes room for the blocks below that number."""
        if size > len(self.blocks):
            old, self.blocks = self.blocks, np.zeros(max(size, len(self.blocks) * 5 // 4), BLOCK)
            self.blocks[: len(old)] = old

    def load(self, session: Session, numbers: Sequence[int]) -> None:
        self.reserve(max(numbers, default=-1) + 1)
        for at in range(0, len(numbers), _BLOCKS_AT_ONCE):
            some = numbers[at : at + _BLOCKS_AT_ONCE]
            values = session.hmget(session.keys["counts"], some)
            found = [number for number, value in zip(some, values, strict=True) if value]
            self.blocks[found] = np.frombuffer(b"".join(filter(None, values)), BLOCK)
        self.newest = int(self.blocks["applied"][list(numbers)].max(initial=self.newest))

    def replace_with(self, other: "Counts") -> None:
        self.blocks, self.newest = other.blocks, other.newest

    def apply(self, entries: list[Appended], half_lives: Floats) -> None:
        """A block passes over the entries that it already holds, so applying one twice does no harm.

        `half_lives` is by block, and infinite where there is none.
        """
        for is_recount, run in groupby(
            entries, key=lambda each: bool(each.entry.recounted or each.entry.freed)
        ):
            if is_recount:
                for each in run:
                    self._replace(each)
            else:
                self._add_entries(list(run), half_lives)

    def add(self, deltas: Rows, now: float, half_lives: Floats) -> None:
        if not len(deltas):
            return
        block, slot = np.divmod(deltas["cell"].astype(np.intp), CELLS_A_BLOCK)
        self.reserve(int(block.max()) + 1)
        is_touched = np.bincount(block) > 0
        touched, position = np.flatnonzero(is_touched), (is_touched.cumsum() - 1)[block]
        half_life = np.append(half_lives, np.inf).take(touched, mode="clip")
        was_as_of = self.blocks["as_of"][touched]
        self.blocks["as_of"][touched] = as_of = np.maximum(was_as_of, now)

        place, size = position * CELLS_A_BLOCK + slot, len(touched) * CELLS_A_BLOCK
        ages = np.clip(as_of[position] - deltas["second"] - 0.5, 0.0, OLDEST)
        *totals, joined = deltas["sums"].T
        added = np.zeros((RECENCY.stop, size))
        added[FADED] = added[TOTALS] = [np.bincount(place, values, size) for values in totals]
        if np.isfinite(half_life).any():
            left = np.exp2(-ages / half_life[position])
            added[FADED] = [np.bincount(place, values * left, size) for values in totals]
        if joined.any():
            added[RECENCY] = [np.bincount(place, joined * np.exp(ages * (-1 / s)), size) for s in TIME_SCALES]
        sums = self.blocks["sums"][touched]
        sums *= fading(as_of - was_as_of, half_life)[:, None]
        sums += added.T.reshape(sums.shape)
        self.blocks["sums"][touched] = sums

    def unapplied(self, entry_id: int, rows: Rows) -> Rows:
        """Those rows of an entry whose blocks do not hold it yet."""
        if not len(rows) or entry_id > self.newest:
            return rows
        blocks = rows["cell"] // CELLS_A_BLOCK
        self.reserve(int(blocks.max()) + 1)
        return rows.compress(self.blocks["applied"][blocks] < entry_id)

    def _add_entries(self, entries: list[Appended], half_lives: Floats) -> None:
        if not len(touched := blocks_of(entries)):
            return
        self.reserve(int(touched[-1]) + 1)
        deltas = concatenate([self.unapplied(each.id, each.deltas) for each in entries], DELTA)
        self.add(deltas, max(each.entry.time for each in entries), half_lives)
        delays = concatenate([self.unapplied(each.id, each.delays) for each in entries], DELAY)
        np.add.at(self.blocks["delays"], (delays["cell"] // CELLS_A_BLOCK, delays["bin"]), delays["count"])
        for each in entries:
            if len(each.selections):
                self._select(self.unapplied(each.id, each.selections), each.entry.time)
        self.mark_applied(touched, entries[-1].id)

    def mark_applied(self, blocks: Ints, entry_id: int) -> None:
        self.blocks["applied"][blocks] = np.maximum(self.blocks["applied"][blocks], entry_id)
        self.newest = max(self.newest, entry_id)

    def _select(self, selected: Rows, now: float) -> None:
        at = np.divmod(selected["cell"], CELLS_A_BLOCK)
        total, outstanding, mark, _ = self.blocks["selections"][at].T
        # The process has settled the outstanding selections that it saw, unless another did so first.
        is_first = mark == selected["mark"]
        outstanding = np.maximum(outstanding - selected["settled"] * is_first, 0.0)
        self.blocks["selections"][at] = np.column_stack(
            [
                total + selected["selections"],
                outstanding + selected["selections"],
                np.where(is_first, selected["impressions"], mark),
                np.full(len(selected), now),
            ]
        )

    def _replace(self, appended: Appended) -> None:
        entry_id, entry, touched = appended.id, appended.entry, blocks_of([appended])
        self.reserve(int(touched[-1]) + 1)
        touched = touched[self.blocks["applied"][touched] < entry_id]
        for number in entry.recounted.keys() & touched.tolist():
            (block,) = unpack([entry.recounted[number]], BLOCK)
            for field in ("as_of", "delays", "sums"):
                self.blocks[field][number] = block[field]
        block, slot = np.divmod(np.array(entry.freed, np.intp), CELLS_A_BLOCK)
        is_due = np.isin(block, touched)
        self.blocks["selections"][block[is_due], slot[is_due]] = 0
        self.mark_applied(touched, entry_id)
