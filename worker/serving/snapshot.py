"""What this process knows of the store. Requests read it; they never wait for Redis.

Everything here runs on the event loop. Only the calls to Redis go to other threads.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from worker.serving.chooser import SegmentChooser
from worker.serving.experiment import Experiment
from worker.serving.shard_snapshot import ShardSnapshot
from worker.store.store import Store


class Snapshot:
    def __init__(self, store: Store, clock: Callable[[], float] = time.time, only: str | None = None) -> None:
        self.store, self.clock = store, clock
        # By experiment and segment as requests write them: the chooser, and the segment as text.
        self.choosers: dict[tuple[Any, Any], tuple[SegmentChooser, str | None]] = {}
        self.shards = [ShardSnapshot(catalog, clock, self.choosers.clear, only) for catalog in store.catalogs]

    def shard_of(self, experiment: str) -> ShardSnapshot:
        return self.shards[self.store.catalog_of(experiment).shard.index]

    def find(self, name: str) -> Experiment | None:
        experiment = self.shard_of(name).experiments.get(name)
        return experiment if experiment and experiment.exists else None

    def experiments(self) -> list[Experiment]:
        found = (each for shard in self.shards for each in shard.experiments.values() if each.exists)
        return sorted(found, key=lambda experiment: experiment.name)

    @property
    def read_at(self) -> float:
        """When the oldest shard was last known to be current; 0 before the first snapshot."""
        return min(shard.read_at for shard in self.shards)

    async def load(self) -> None:
        await asyncio.gather(*(shard.refresh() for shard in self.shards))

    async def freshen(self, shards: Iterable[ShardSnapshot] | None = None, patience: float = 1.0) -> None:
        """For those who read figures: each process then gives the same. It does not wait long for Redis."""
        refreshes = [shard.refresh() for shard in (self.shards if shards is None else shards) if shard.is_up]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(asyncio.gather(*refreshes)), patience)

    async def keep_fresh(self, least_wait: float) -> None:
        async def follow(shard: ShardSnapshot) -> None:
            while True:
                await shard.refresh(is_routine=True)
                await asyncio.sleep(max(shard.due - time.monotonic(), least_wait))

        await asyncio.gather(*map(follow, self.shards))
