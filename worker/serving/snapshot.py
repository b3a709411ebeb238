"""What this process knows of the store. Requests read it; they never wait for Redis.

Everything here runs on the event loop. Only the calls to Redis go to other threads.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import structlog

from worker.errors import UnavailableError, UserError
from worker.schema.definitions import Record
from worker.schema.limits import LimitError
from worker.serving.desk import Desk, Office
from worker.serving.experiment import Experiment
from worker.serving.tally import Tally
from worker.store.catalog import Catalog
from worker.store.follower import Follower, Page
from worker.store.selections import Flusher
from worker.store.store import Store

log = structlog.get_logger()
INTERVAL, SLOWEST_INTERVAL = 0.1, 0.5
# Each experiment or segment that has changed costs some 0.3 ms to take in and choose for again.
# Waiting this long for each leaves most of the core to requests, however many there are.
_INTERVAL_A_CHANGE = 0.0015


class Part:
    """The snapshot's part for one shard. A shard that is down holds up no other."""

    def __init__(self, catalog: Catalog, clock: Callable[[], float], only: str | None = None) -> None:
        self.follower, self._flusher = Follower(catalog, only), Flusher(catalog)
        self._clock, self._office = clock, Office(clock, np.random.default_rng())
        self._caps = catalog.caps()
        self._spare_cells: int | None = None
        self.experiments: dict[str, Experiment] = {}
        self._desks: dict[str, dict[str, Desk]] = {}
        self.read_at, self.due = 0.0, 0.0
        self.is_up = False
        self._records: dict[str, Record] = {}
        self._loading: dict[str, Tally] = {}
        self._lock = asyncio.Lock()

    @property
    def is_overdue(self) -> bool:
        return self.due < time.monotonic() and not self._lock.locked()

    def experiment(self, name: str) -> Experiment:
        if name not in self.experiments:
            self.experiments[name] = Experiment(name, self._clock)
        return self.experiments[name]

    def admit_experiment(self, name: str) -> None:
        """One that only a request has named. The store's caps hold in this process's memory too."""
        if len(self.experiments) - len(self._records) >= self._caps["experiments"]:
            raise LimitError(
                "the cap on undeclared experiments (--max-experiments) is reached: declare this one"
            )
        self.experiment(name)

    def admit_arms(self, experiment: Experiment, names: set[str]) -> set[int]:
        arms = experiment.tally.arms
        if new := len(names.difference(arms)):
            if len(arms) + new > self._caps["arms"]:
                raise LimitError(
                    f"`arms` would take the experiment past the limit of {self._caps['arms']} arms"
                )
            if not self._take_cells(new):
                raise LimitError("`arms` names new arms, and the cap on cells (--max-cells) is reached")
        return set(map(arms.add, names))

    def desk(self, name: str, segment: str) -> Desk:
        """A segment past the caps is served as no segment, which is also how its events are counted."""
        experiment, desks = self.experiments[name], self._desks.setdefault(name, {})
        if segment and segment not in desks and segment not in experiment.tally.segments:
            has_room = max(len(desks), len(experiment.tally.segments)) <= self._caps["segments"]
            segment = segment if has_room and self._take_cells(1) else ""
        if segment not in desks:
            desks[segment] = Desk(experiment, segment, self._office)
        return desks[segment]

    def _take_cells(self, wanted: int) -> bool:
        if self._spare_cells is None:
            held = sum(len(each.tally.arms) for each in self.experiments.values())
            self._spare_cells = self._caps["cells"] - held - sum(map(len, self._desks.values()))
        has_room = wanted <= self._spare_cells
        self._spare_cells -= wanted * has_room
        return has_room

    async def refresh(self) -> None:
        """Flushes this process's selections, then reads what is new."""
        async with self._lock:
            began = self._clock()
            if not self._flusher.waiting and not self.follower.is_rebuilding:
                self._flusher.add(
                    [selected for desk in self._office.busy for selected in desk.take_unflushed()]
                )
            changes = len(self._office.busy) if self._flusher.waiting else 0
            try:
                pages = self._take(await asyncio.to_thread(self._exchange))
                while self.follower.unread:
                    pages += self._take(await asyncio.to_thread(self.follower.look))
                changes = max(changes, pages)
            except (UnavailableError, UserError) as error:
                log.warning("Selecting from the last snapshot", cause=str(error))
                self.is_up = False
            else:
                self.is_up = True
                if self.follower.is_rebuilding:
                    log.warning(
                        "Redis has lost writes; selecting from the last snapshot until ingest catches up"
                    )
                else:
                    self.read_at = began
            self._office.processes = max(self.follower.standing.writers, 1)
            for desk in list(self._office.busy):
                desk.tidy(self.read_at == began and not self._flusher.waiting)
            wait = min(max(changes * _INTERVAL_A_CHANGE, INTERVAL), SLOWEST_INTERVAL)
            self.due, self._spare_cells = time.monotonic() + wait, None

    def _exchange(self) -> list[Page]:
        try:
            self._flusher.send(self._clock())
        except UnavailableError as error:  # a full or read-only Redis can still be read
            if error.__cause__ and self.is_up:
                log.warning("Keeping selection counts for later", cause=str(error))
        return self.follower.look()

    def _take(self, pages: list[Page]) -> int:
        self._caps = self.follower.catalog.caps()
        if (records := self.follower.catalog.records) is not self._records:
            for name in records.keys() | self._records.keys():
                if records.get(name) is not self._records.get(name):
                    self._renew(name, self.experiment(name).tally)
            self._records = records
        for name, rows, is_first, is_last in pages:
            if is_first:
                self._loading[name] = Tally()
            if name in self._loading:  # the old counts serve until the new ones are whole
                self._loading[name].add(rows)
                if is_last:
                    self._renew(name, self._loading.pop(name))
            else:
                experiment = self.experiment(name)
                segments = experiment.tally.add(rows)
                experiment.changed()
                self._outdate(name, segments | {""})
        return len(pages)

    def _renew(self, name: str, tally: Tally) -> None:
        self._outdate(name, self._desks.get(name, ()))
        self.experiment(name).renew(self.follower.catalog[name], tally)

    def _outdate(self, name: str, segments: Iterable[str]) -> None:
        desks = self._desks.get(name, {})
        for segment in segments:
            if segment in desks:
                desks[segment].outdate()


class Snapshot:
    def __init__(self, store: Store, clock: Callable[[], float] = time.time, only: str | None = None) -> None:
        self.store, self.clock = store, clock
        self.parts = [Part(catalog, clock, only) for catalog in store.catalogs]

    def part_of(self, experiment: str) -> Part:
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

    async def freshen(self, parts: Iterable[Part] | None = None, patience: float = 1.0) -> None:
        """For those who read figures: each process then gives the same. It does not wait long for Redis."""
        refreshes = [part.refresh() for part in (self.parts if parts is None else parts) if part.is_up]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(asyncio.gather(*refreshes)), patience)

    async def keep_fresh(self, least_wait: float) -> None:
        async def follow(part: Part) -> None:
            while True:
                await part.refresh()
                await asyncio.sleep(max(part.due - time.monotonic(), least_wait))

        await asyncio.gather(*map(follow, self.parts))
