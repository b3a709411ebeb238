"""The fold: moving the journal into the stored counts and the history, a few blocks at a time.

A block and its buckets are written in one transaction, and the block says which entries it holds. So a fold
may stop at any point, and any process may do it again.
"""

import time
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from worker.bandit.evidence import Ints
from worker.store import history, journal
from worker.store.catalog import Catalog
from worker.store.counts import CELLS_A_BLOCK, Counts, blocks_of
from worker.store.history import Ages
from worker.store.journal import DELTA, Appended, Rows
from worker.store.lease import Lease
from worker.store.session import StaleError, hdel, hset

# A step's work is counted in fields of the history. A block weighs as much as several, and a row far less.
_WORK_A_STEP, _WORK_A_BLOCK, _WORK_A_ROW = 2500, 8, 0.04
_MOST_ROWS = 500_000  # in hand at a time
_KEPT_SECONDS = 4


class _Step(NamedTuple):
    blocks: Ints
    entries: list[Appended]  # with only the rows of those blocks
    dated: list[tuple[int, Rows]]  # by entry, their rows for the history: those in a cut too


class Fold:
    """Folds the entries that are published when it is made. Call `step` until it returns False."""

    def __init__(self, catalog: Catalog, lease: Lease) -> None:
        self._catalog = catalog
        self._begin(lease)

    def _begin(self, lease: Lease) -> None:
        folded = int(lease.meta["folded"])
        entries, cut = list[Appended](), list[Rows]()
        published, rows = int(lease.meta["published"]), 0
        for each in takewhile(lambda e: e.id <= published, journal.read_after(lease.session, folded)):
            entries.append(each)
            cut.append(journal.unpack([each.entry.cut_deltas], DELTA))
            if (rows := rows + len(each.deltas) + len(cut[-1])) > _MOST_ROWS:
                break
        self._to = entries[-1].id if entries else folded
        self._steps, self._is_all = self._plan(entries, cut), rows <= _MOST_ROWS

    def step(self, lease: Lease) -> bool:
        if not journal.holds(lease.session, self._to):
            raise StaleError("Redis has lost entries that were being folded")
        if self._steps and int(lease.meta["folded"]) < self._to:
            self._fold_blocks(lease, self._steps.pop())
        else:
            self._steps.clear()
        if not self._steps and int(lease.meta["folded"]) <= self._to:
            lease.writes.append(("HSET", lease.keys["meta"], "folded", self._to, "folded_at", int(lease.now)))
            self._trim(lease)
            journal.keep_ids_in_range(lease.session, self._to)
        lease.commit()
        if not self._steps and not self._is_all:
            self._begin(lease)
            return True
        return bool(self._steps)

    def _trim(self, lease: Lease) -> None:
        """Entries stay for some seconds after they are folded, for the readers that have yet to see them."""
        wait = float(lease.meta.get("trim_at", 0)) - lease.now
        if not 0 <= wait <= _KEPT_SECONDS:  # it is longer only if Redis's clock has gone back
            first_kept = journal.id_text(int(lease.meta.get("trim_to", 0)))
            lease.writes.append(("XTRIM", lease.keys["journal"], "MINID", first_kept))
            next_trim = ("trim_to", self._to, "trim_at", lease.now + _KEPT_SECONDS)
            lease.writes.append(("HSET", lease.keys["meta"], *next_trim))

    def _ages(self) -> Ages:
        return Ages.at(time.time(), self._catalog.in_force.attribution_window)

    def _plan(self, entries: list[Appended], cut: list[Rows]) -> list[_Step]:
        dated = journal.concatenate([*(each.deltas for each in entries), *cut], DELTA)
        rows = np.bincount(dated["cell"] // CELLS_A_BLOCK)
        if not len(touched := np.union1d(blocks_of(entries), np.flatnonzero(rows))):
            return []
        fields = np.unique(history.field_ids(dated, self._ages())) & 0xFFFFFFFF
        work = np.bincount(fields, minlength=touched[-1] + 1) + float(_WORK_A_BLOCK)
        work[: len(rows)] += _WORK_A_ROW * rows
        work_before = work[touched].cumsum() - work[touched]
        groups = np.split(touched, np.flatnonzero(np.diff(work_before // _WORK_A_STEP)) + 1)
        firsts = np.array([group[0] for group in groups[1:]], np.intp) * CELLS_A_BLOCK

        def split(rows: Rows) -> list[Rows]:
            if not len(rows) or not len(firsts):
                return [rows] * len(groups)
            rows = rows.take(rows["cell"].argsort(kind="stable"))
            return [
                rows[a:b] for a, b in pairwise([0, *rows["cell"].searchsorted(firsts).tolist(), len(rows)])
            ]

        steps = [_Step(group, [], []) for group in groups]
        for each, its_cut in zip(entries, cut, strict=True):
            parts = map(split, (each.deltas, each.delays, each.selections, its_cut))
            for step, deltas, delays, selections, cut_deltas in zip(steps, *parts, strict=True):
                step.entries.append(Appended(each.id, each.entry, deltas, delays, selections))
                step.dated.extend([(each.id, deltas), (each.id, cut_deltas)])
        return steps

    def _fold_blocks(self, lease: Lease, step: _Step) -> None:
        names, counts, ages, blocks = self._catalog.names, Counts(), self._ages(), step.blocks
        counts.load(lease.session, blocks.tolist())
        dated = journal.concatenate([counts.unapplied(*each) for each in step.dated], DELTA)
        history.add(lease, history.into_buckets(dated, ages, self._catalog.cut_edges), ages)
        counts.apply(step.entries, names.half_lives)
        counts.mark_applied(blocks, self._to)
        owned = [block for block in blocks.tolist() if block in names.pages]
        lease.writes += hset(lease.keys["counts"], owned, [counts.blocks[block].tobytes() for block in owned])
        lease.writes += hdel(
            lease.keys["counts"], [block for block in blocks.tolist() if block not in names.pages]
        )
