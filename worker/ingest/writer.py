"""A batch into one shard: refuse what must be refused, then count the rest and move the offsets together."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import structlog

from worker.bandit.evidence import Bools, Ints
from worker.ingest.acceptance import Acceptance, Refusals, Sorted
from worker.schema.batch import (
    BAD,
    OTHER_TYPE,
    REWARD,
    Batch,
    Partition,
    Position,
    parse_positions,
    position_of,
)
from worker.store.catalog import Catalog
from worker.store.counting import NOTHING, count, watermark
from worker.store.lease import Lease
from worker.store.ledger import Ledger, Place
from worker.store.session import StaleError, hset_all

log = structlog.get_logger()
_EVENTS_A_COMMIT = 12_000  # Redis takes about a microsecond for each, and serves nobody else meanwhile


class Move(NamedTuple):
    """Where this process believes a partition to stand, and where it is to stand."""

    old: Position | None
    new: Position


def in_commits(rows: Ints) -> list[Ints]:
    """The rows, a commit's worth at a time; at least one chunk."""
    return np.array_split(rows, len(rows) // _EVENTS_A_COMMIT + 1)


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
    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self._acceptance = catalog, Acceptance(catalog)
        # Every partition of the event topics. Join state is freed by the slowest; without any, never.
        self.partitions: list[Partition] = []
        self.needs_sweep = False
        self._failed_commits = 0

    def chunks(self, batch: Batch) -> list[Ints]:
        """The rows that concern this shard: its own, and those that could not be read."""
        return in_commits(np.flatnonzero(self._is_mine(batch, slice(None)) | (batch.events["kind"] == BAD)))

    def ingest(
        self, batch: Batch, rows: Ints, moves: dict[str, Move], dead_letter: Callable[[Batch, Refusals], None]
    ) -> None:
        """Kafka has each dead letter before the offsets pass it."""
        kinds = batch.events["kind"][rows[self._is_mine(batch, rows)]]
        counters = Counter(
            events=len(kinds), rewards=int((kinds == REWARD).sum()), ignored=int((kinds == OTHER_TYPE).sum())
        )
        counters.update(commits=int(len(kinds) > 0), retries=self._failed_commits)
        self._failed_commits += bool(len(kinds))
        with self.catalog.leased() as lease:
            reached_time = self._check(lease, moves)
            accepted, refusals, more = self._sort(lease, batch, rows)
            if refusals:
                is_mine = self._is_mine(batch, np.array(list(refusals)))
                own = {
                    row: problem
                    for (row, problem), mine in zip(refusals.items(), is_mine, strict=True)
                    if mine
                }
                if own:
                    dead_letter(batch, own)
                counters.update(f"rejected:{problem.code}" for problem in own.values())
                # Every shard notes an event that could not be read: any may turn out to be its shard.
                ledger = Ledger(lease.session, refused := places(batch, list(refusals)))
                for place in refused:
                    ledger[place] = True
                lease.writes += ledger.writes()
            self._stage_moves(lease, moves, reached_time)
            self.needs_sweep = count(self.catalog, lease, accepted, reached_time, dict(counters) | more)
        self._failed_commits = 0

    def note(self, moves: dict[str, Move], **counters: int) -> None:
        """A commit without events. It also sweeps the join table."""
        with self.catalog.leased() as lease:
            reached_time = self._check(lease, moves)
            self._stage_moves(lease, moves, reached_time)
            self.needs_sweep = count(self.catalog, lease, NOTHING, reached_time, counters)

    def retry(self, batch: Batch, rows: Ints) -> tuple[list[int], Refusals]:
        """Counts the rows that this shard once refused and now accepts. Returns those tried, and refused."""
        place_of = dict(zip(rows.tolist(), places(batch, rows.tolist()), strict=True))
        with self.catalog.leased() as lease:
            ledger = Ledger(lease.session, list(place_of.values()))
            waiting = [row for row, place in place_of.items() if ledger[place]]
            accepted, refusals, counters = self._sort(lease, batch, np.array(waiting, np.intp))
            for row in waiting:
                ledger[place_of[row]] = row in refusals
            lease.writes += ledger.writes()
            count(self.catalog, lease, accepted, 0, counters)
        return waiting, refusals

    def _is_mine(self, batch: Batch, rows: Ints | slice) -> Bools:
        lookup = self._acceptance.lookup
        lookup.extend(batch.cells)
        is_mine: Bools = lookup.is_mine[batch.cells.experiment_of[batch.events["cell"][rows]]]
        return is_mine

    def _sort(self, lease: Lease, batch: Batch, rows: Ints) -> Sorted:
        kinds = batch.events["kind"][rows]
        found = self._acceptance.sort(lease, batch, rows[self._is_mine(batch, rows) & (kinds <= REWARD)])
        found.refusals.update({row: batch.problems[row] for row in rows[kinds == BAD].tolist()})
        if found.counters["unsegmented"]:
            log.warning("Counting events without their segment: --max-segments or --max-cells is reached")
        return found

    def _check(self, lease: Lease, moves: dict[str, Move]) -> int:
        """Checks that the partitions stand where the batch begins, and returns the watermark before it.

        This one comparison stops a batch that was counted though its reply was lost, a consumer that has lost
        its partition, and a batch that follows one which Redis has lost.
        """
        stored = parse_positions(lease.session.read("offsets"))
        if any(stored.get(key) != move.old for key, move in moves.items()):
            raise StaleError("Redis does not stand where it stood")
        return watermark(self.partitions, stored)

    def _stage_moves(self, lease: Lease, moves: dict[str, Move], reached_time: int) -> None:
        lease.writes += hset_all(lease.keys["offsets"], {key: str(move.new) for key, move in moves.items()})
        if self.partitions:
            topics = " ".join(sorted({f"{each.topic}:{each.topic_id}" for each in self.partitions}))
            lease.writes.append(("HSET", lease.keys["meta"], "topics", topics, "watermark", reached_time))
