"""Chores between batches, in small steps. A shard's fall to whoever reads the partition of its number."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from worker import kafka
from worker.ingest.writer import ShardWriter
from worker.schema.batch import Partition
from worker.store import ledger, upkeep
from worker.store.history import HOUR
from worker.store.session import StaleError
from worker.store.upkeep import Steps

_LEAST_SECONDS, _MOST_SECONDS = 0.01, 0.25
_EARLY = 0.2  # a tick begins a chore that is almost due, since the next tick is a second away


@dataclass
class _Chore:
    partition: Partition
    begin: Callable[[], Steps]
    every: float
    due: float = 0.0
    steps: Steps | None = None


class Upkeep:
    def __init__(self, writers: list[ShardWriter], topics: kafka.Topics, partitions: list[Partition]) -> None:
        self._topics, self._partitions = topics, partitions
        kinds: list[tuple[Callable[[ShardWriter], Steps], float]] = [  # the most urgent first
            (lambda writer: upkeep.publish(writer.catalog), 1 + _EARLY / 2),
            (_sweep, 1),
            (lambda writer: upkeep.fold(writer.catalog), upkeep.FOLD_SECONDS),
            (lambda writer: upkeep.recount_outdated(writer.catalog), 1),
            (lambda writer: upkeep.age(writer.catalog), 300),
            (self._prune_ledger, HOUR),
        ]
        self._chores = [
            _Chore(partitions[index % len(partitions)], partial(begin, writer), every)
            for begin, every in kinds
            for index, writer in enumerate(writers)
        ]
        self._cpu_at_last_step = time.thread_time()

    @property
    def has_work(self) -> bool:
        return any(chore.steps for chore in self._chores)

    def step(self, mine: list[Partition], is_tick: bool) -> None:
        """Takes time in step with the work since the last step, so it keeps up with a backlog."""
        now, worked = time.monotonic(), time.thread_time() - self._cpu_at_last_step
        until = now + min(max(2 * worked, _LEAST_SECONDS), _MOST_SECONDS)
        for chore in self._chores:
            if not chore.steps and now + _EARLY * is_tick >= chore.due and chore.partition in mine:
                chore.steps, chore.due = chore.begin(), now + chore.every
        for chore in self._chores:
            while chore.steps and time.monotonic() < until:
                steps, chore.steps = chore.steps, None
                try:
                    next(steps)
                    chore.steps = steps
                except (StopIteration, StaleError):  # stale: another process has done it, or Redis lost it
                    pass
        self._cpu_at_last_step = time.thread_time()

    def _prune_ledger(self, writer: ShardWriter) -> Steps:
        with writer.catalog.shard.session() as session:
            is_empty = not session.call("HLEN", session.keys["refused"])
        if not is_empty:
            ledger.forget_before(writer.catalog.shard, self._topics.beginnings(self._partitions))
        yield


def _sweep(writer: ShardWriter) -> Steps:
    while writer.needs_sweep:
        writer.note({})
        yield
