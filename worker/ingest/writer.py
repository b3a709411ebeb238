"""A batch into the store: for each shard, refuse what must be refused, then count the rest."""

import time
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import structlog

from worker.bandit.evidence import Bools, Ints
from worker.schema import limits
from worker.schema.batch import BAD, OTHER_TYPE, REWARD, Batch, Position, position_of
from worker.schema.requests import Problem
from worker.store.catalog import Catalog
from worker.store.counting import Changes, Swap, count
from worker.store.keys import shard_of
from worker.store.ledger import Ledger, Place

log = structlog.get_logger()
Refusals = dict[int, Problem]

# About how many microseconds of Redis one script call may take, and what each thing in it takes.
_CALL, _EVENT, _REWARD, _CELL_MINUTE, _EXPERIMENT = 11_000, 4, 16, 20, 40
_CAPS = {
    "arms": f"the experiment has reached the limit of {limits.ARMS_PER_EXPERIMENT} arms",
    "experiments": "the cap on undeclared experiments (--max-experiments) is reached: declare this one",
    "cells": "the cap on cells (--max-cells) is reached: declare this arm",
}


def places(batch: Batch, rows: list[int]) -> list[Place]:
    found = zip(batch.events["partition"][rows].tolist(), batch.events["place"][rows].tolist(), strict=True)
    return [(batch.partitions[partition], place) for partition, place in found]


def reached(batch: Batch, rows: Ints, positions: dict[str, Position]) -> Bools:
    """Which rows lie at or after these positions."""
    found = [position_of(partition, positions) for partition in batch.partitions]
    starts = np.array([position.place if position else 0 for position in found], np.int64)
    after: Bools = batch.events["place"][rows] >= starts[batch.events["partition"][rows]]
    return after


class ShardWriter:
    """Writes one batch to one shard. Events without an experiment are the first shard's to account for."""

    def __init__(self, catalog: Catalog, batch: Batch) -> None:
        self.catalog, self._batch = catalog, batch
        shard = catalog.shard
        numbers: dict[str, int] = {}
        self._experiment = np.array(
            [numbers.setdefault(cell.experiment, len(numbers)) for cell in batch.cells]
        )
        owners = np.array([shard_of(name, shard.of) if name else 0 for name in numbers])
        self._is_mine = (owners == shard.index)[self._experiment]

    def chunks(self) -> Iterator[Ints]:
        """All the batch's rows, as many at a time as one script call should take; at least one chunk."""
        events, start = self._batch.events, 0
        work = np.flatnonzero(self._is_mine[events["cell"]] | (events["kind"] == BAD))
        while True:
            some = events.take(work[: _CALL // _EVENT])
            costs = np.where(some["kind"] == REWARD, _REWARD, _EVENT)
            costs[np.unique(some["time"] // 60_000 << 31 | some["cell"], return_index=True)[1]] += (
                _CELL_MINUTE
            )
            costs[np.unique(self._experiment[some["cell"]], return_index=True)[1]] += _EXPERIMENT
            work = work[costs.cumsum().searchsorted(_CALL, side="right") :]
            yield np.arange(start, start := int(work[0]) if len(work) else len(events))
            if not len(work):
                return

    def ingest(self, rows: Ints, offsets: list[Swap], dead_letter: Callable[[Batch, Refusals], None]) -> int:
        """Returns how many were this shard's. Kafka has each dead letter before the offsets pass it."""
        events, sent = self._batch.events, set[int]()
        mine = rows[self._is_mine[events["cell"][rows]]]
        others, rewards = (int((events["kind"][mine] == kind).sum()) for kind in (OTHER_TYPE, REWARD))
        read = {"events": len(mine), "rewards": rewards, "ignored": others}

        def changes(refusals: Refusals) -> Changes:
            own = {row: problem for row, problem in refusals.items() if self._is_mine[events["cell"][row]]}
            if new := {row: problem for row, problem in own.items() if row not in sent}:
                dead_letter(self._batch, new)
                sent.update(new)
            # Every shard notes an event that could not be read: any may turn out to be its shard.
            ledger = Ledger(self.catalog.shard, refused := places(self._batch, list(refusals)))
            for place in refused:
                ledger[place] = True
            counters = Counter(f"rejected:{problem.code}" for problem in own.values())
            return Changes(offsets, ledger.swaps(), read | counters)

        self._count(rows, changes)
        return len(mine)

    def retry(self, rows: Ints) -> tuple[list[int], Refusals]:
        """Counts the rows that this shard once refused and now accepts. Returns those tried, and refused."""
        place_of = dict(zip(rows.tolist(), places(self._batch, rows.tolist()), strict=True))
        ledger = Ledger(self.catalog.shard, list(place_of.values()))
        waiting = [row for row, place in place_of.items() if ledger[place]]

        def changes(refusals: Refusals) -> Changes:
            for row in waiting:
                ledger[place_of[row]] = row in refusals
            return Changes([], ledger.swaps(), {})

        return waiting, self._count(np.array(waiting, np.intp), changes)

    def _count(self, rows: Ints, changes: Callable[[Refusals], Changes]) -> Refusals:
        batch = self._batch
        kinds, cells = batch.events["kind"][rows], batch.events["cell"][rows]
        refusals = {row: batch.problems[row] for row in rows[kinds == BAD].tolist()}
        rows = rows[self._is_mine[cells] & (kinds <= REWARD)]
        while True:
            config = self.catalog.config
            wanted, out_of_range = judge(self.catalog, batch, rows)
            # A dead letter cannot be taken back. So it is written only by the latest definitions,
            # and its event stays refused, for a retry to count, even if they change a moment later.
            if out_of_range:
                self.catalog.sync()
                if self.catalog.config != config:
                    continue
            refusals |= out_of_range
            wanted = wanted[~np.isin(wanted, list(refusals))] if refusals else wanted
            events = batch.events.take(wanted)
            outcome = count(self.catalog, events, batch.cells, changes(refusals), time.time())
            if outcome.unsegmented:
                log.warning("Counting events without their segment: --max-segments or --max-cells is reached")
            if outcome.done:
                return refusals
            needs_cell = (events["kind"] != REWARD) | ~events["joined"]
            for row, cell in zip(
                wanted[needs_cell].tolist(), events["cell"][needs_cell].tolist(), strict=True
            ):
                if cap := outcome.capped.get(cell):
                    refusals[row] = Problem(f"too_many_{cap}", _CAPS[cap])
            if not outcome.capped:
                self.catalog.sync()


def judge(catalog: Catalog, batch: Batch, rows: Ints) -> tuple[Ints, Refusals]:
    """By the definitions in force: the rows to count, and those refused. Purged events are neither."""
    cells, rewards = batch.events["cell"][rows], batch.events["reward"][rows]
    used = np.flatnonzero(np.bincount(cells)).tolist()
    names = [batch.cells[cell].experiment for cell in used]
    kept = np.ones(len(rows), bool)
    for name in set(names):
        if before := catalog[name].purged_before:
            purged = {key: Position.parse(text) for key, text in before.items()}
            numbers = [cell for cell, its in zip(used, names, strict=True) if its == name]
            kept &= reached(batch, rows, purged) | ~np.isin(cells, numbers)
    ranges = np.zeros((len(batch.cells), 2))  # right for the other cells too, as every range holds 0
    for cell in np.unique(cells[rewards != 0]).tolist():
        ranges[cell] = catalog[batch.cells[cell].experiment].reward_range
    in_range = (ranges[cells, 0] <= rewards) & (rewards <= ranges[cells, 1])
    refusals = {}
    for at in np.flatnonzero(kept & ~in_range).tolist():
        message = (
            f"`reward` is {rewards[at]}, outside the experiment's reward_range {ranges[cells[at]].tolist()}"
        )
        refusals[int(rows[at])] = Problem("reward_out_of_range", message)
    return rows[kept & in_range], refusals
