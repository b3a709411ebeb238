"""Chores between batches, in small steps: the join table, aging time buckets, the ledger of refusals."""

import time
from collections.abc import Iterator

from worker import kafka
from worker.schema.batch import Partition
from worker.store import buckets, expiry, ledger
from worker.store.catalog import Catalog
from worker.store.store import Store

_EVENTS_A_SWEEP = 1500
_STEPS = 6  # enough to keep up with the events between two sweeps
_TIDYING_SECONDS = 0.02


class Upkeep:
    def __init__(self, store: Store, topics: kafka.Topics, partitions: list[Partition]) -> None:
        self._store, self._topics, self._partitions = store, topics, partitions
        self._unswept = dict.fromkeys(store.catalogs, 0)
        self._behind: set[Catalog] = set()
        self._tidying: Iterator[None] | None = None
        self._next_pruning = time.monotonic() + 60

    @property
    def has_work(self) -> bool:
        return bool(self._behind or self._tidying)

    def counted(self, catalog: Catalog, events: int) -> None:
        self._unswept[catalog] += events
        if self._unswept[catalog] >= _EVENTS_A_SWEEP:
            self._sweep(catalog)

    def step(self, mine: list[Partition], is_tick: bool) -> None:
        """Chores that no event calls for fall to whoever reads the first partition."""
        is_janitor = self._partitions[0] in mine
        for catalog in self._store.catalogs if is_tick and is_janitor else list(self._behind):
            self._sweep(catalog)
        if is_tick and is_janitor:
            self._tidying = self._tidying or self._tidy()
        if self._tidying:
            tidying, self._tidying, until = self._tidying, None, time.monotonic() + _TIDYING_SECONDS
            for _ in tidying:
                if time.monotonic() > until:
                    self._tidying = tidying
                    break

    def _sweep(self, catalog: Catalog) -> None:
        self._unswept[catalog] = 0
        self._behind.add(catalog)
        if not all(expiry.sweep(catalog, self._partitions) for _ in range(_STEPS)):
            self._behind.remove(catalog)

    def _tidy(self) -> Iterator[None]:
        for catalog in self._store.catalogs:
            for experiment in buckets.due(catalog, time.time()):
                yield from buckets.tidy(catalog, experiment, time.time())
        if time.monotonic() > self._next_pruning:
            self._next_pruning = time.monotonic() + buckets.HOUR
            beginnings = self._topics.beginnings(self._partitions)
            for catalog in self._store.catalogs:
                ledger.forget_before(catalog.shard, beginnings)
