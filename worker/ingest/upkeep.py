"""Chores between batches, in small steps: the join table, aging time buckets, the ledger of refusals."""

import time
from collections.abc import Iterator

from worker import kafka
from worker.schema.batch import Partition
from worker.store import buckets, expiry, ledger
from worker.store.store import Store

_EVENTS_A_SWEEP = 1500
_STEPS = 6  # enough to keep up with the events between two sweeps
_TIDYING_SECONDS = 0.02


class Upkeep:
    def __init__(self, store: Store, topics: kafka.Topics, partitions: list[Partition]) -> None:
        self._store, self._topics, self._partitions = store, topics, partitions
        self._shards = [catalog.shard for catalog in store.catalogs]
        self._unswept, self._behind = 0, False
        self._tidying: Iterator[None] | None = None
        self._next_pruning = time.monotonic() + 60

    @property
    def has_work(self) -> bool:
        return self._behind or self._tidying is not None

    def counted(self, events: int) -> None:
        self._unswept += events
        if self._unswept >= _EVENTS_A_SWEEP * len(self._shards):
            self._sweep()

    def step(self, mine: list[Partition], is_tick: bool) -> None:
        """Chores that no event calls for fall to whoever reads the first partition."""
        is_janitor = self._partitions[0] in mine
        if self._behind or (is_tick and is_janitor):
            self._sweep()
        if is_tick and is_janitor:
            self._tidying = self._tidying or self._tidy()
        if self._tidying:
            tidying, self._tidying, until = self._tidying, None, time.monotonic() + _TIDYING_SECONDS
            for _ in tidying:
                if time.monotonic() > until:
                    self._tidying = tidying
                    break

    def _sweep(self) -> None:
        shards, self._unswept = self._shards, 0
        for _ in range(_STEPS):
            shards = [shard for shard in shards if expiry.sweep(shard, self._partitions)]
        self._behind = bool(shards)

    def _tidy(self) -> Iterator[None]:
        for catalog in self._store.catalogs:
            for experiment in buckets.due(catalog, time.time()):
                yield from buckets.tidy(catalog, experiment, time.time())
        if time.monotonic() > self._next_pruning:
            self._next_pruning = time.monotonic() + buckets.HOUR
            beginnings = self._topics.beginnings(self._partitions)
            for shard in self._shards:
                ledger.forget_before(shard, beginnings)
