"""What this process knows of the store. Requests read it; they never wait for Redis.

Everything here runs on the event loop. Only the calls to Redis go to other threads.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from worker.serving.desk import Desk
from worker.serving.experiment import Experiment
from worker.serving.shard_snapshot import ShardSnapshot
from worker.store.store import Store


class Snapshot:
    def __init__(self, store: Store, clock: Callable[[], float] = time.time, only: str | None = None) -> None:
        self.store, self.clock = store, clock
        # By experiment and segment as requests write them: the desk, and the segment as text.
        self.desks: dict[tuple[Any, Any], tuple[Desk, str | None]] = {}
        self.parts = [ShardSnapshot(catalog, clock, self.desks.clear, only) for catalog in store.catalogs]

    def part_of(self, experiment: str) -> ShardSnapshot:
        return self.parts[self.store.catalog_of(experiment).shard.index]

    def find(self, name: str) -> Experiment | None:
        experiment = self.part_of(name).experiments.get(name)
        return experiment if experiment and experiment.exists else None

    def experiments(self) -> list[Experiment]:
        found = (each for part in self.parts for each in part.experiments.values() if each.exists)
        return sorted(found, key=lambda experiment: experiment.name)

    @property
    def read_at(self) -> float:
        """When the oldest part was last known to be current; 0 before the first snapshot."""
        return min(part.read_at for part in self.parts)

    async def load(self) -> None:
        await asyncio.gather(*(part.refresh() for part in self.parts))

    async def freshen(self, parts: Iterable[ShardSnapshot] | None = None, patience: float = 1.0) -> None:
        """For those who read figures: each process then gives the same. It does not wait long for Redis."""
        refreshes = [part.refresh() for part in (self.parts if parts is None else parts) if part.is_up]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(asyncio.gather(*refreshes)), patience)

    async def keep_fresh(self, least_wait: float) -> None:
        async def follow(part: ShardSnapshot) -> None:
            while True:
                await part.refresh()
                await asyncio.sleep(max(part.due - time.monotonic(), least_wait))

        await asyncio.gather(*map(follow, self.parts))
