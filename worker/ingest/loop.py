"""The ingest loop: poll, decode, dead-letter, count, commit."""

import threading
import time
from contextlib import ExitStack, closing

import numpy as np
import structlog

from worker import allocator, kafka
from worker.errors import UnavailableError
from worker.ingest.agreement import Agreement
from worker.ingest.clocks import Clocks, Pace, stamp
from worker.ingest.dead_letters import DeadLetters
from worker.ingest.decode import Decoder, split
from worker.ingest.offsets import Offsets, Targets
from worker.ingest.records import Records, unpack
from worker.ingest.source import Source
from worker.ingest.upkeep import Upkeep
from worker.ingest.writer import reached
from worker.kafka import RebuildError
from worker.schema.batch import INDEX_BITS, Batch, Partition, Position
from worker.schema.timestamps import record_times
from worker.settings import Settings
from worker.store.session import StaleError
from worker.store.startup import wait_for_store
from worker.store.store import Store
from worker.telemetry.board import Slot

log = structlog.get_logger()
_TICK = 1.0
_LONGEST_STEP = 5.0  # then the rest is fetched anew: the group and the supervisor will not wait long
_SHORTEST_STEP = 0.05  # a trickle is gathered for this long, since each step has a fixed cost


def run(settings: Settings, slot: Slot, stop: threading.Event) -> None:
    allocator.tune(30 << 20)
    reading = settings.reading()
    decoder = Decoder(settings, reading.parsed_mapping())
    if not (store := wait_for_store(settings, slot, stop)):
        return
    offsets = [Offsets(catalog) for catalog in store.catalogs]
    agreement = Agreement(store.replicas, reading, slot)

    def session() -> None:
        slot.beat()
        with ExitStack() as stack:
            topics = stack.enter_context(closing(kafka.Topics(settings)))
            topics.ensure("dead-letters")
            if not (partitions := topics.ensure("impressions", "rewards")):
                stop.wait(_TICK)
                return
            ingest = Ingest(store, offsets, decoder, topics, partitions, stack)
            while not stop.is_set():
                agreement.check()
                slot["ingest_blocked"] = not ingest.try_step()
                slot["joined"] = slot["joined"] or ingest.has_joined
                slot.beat()

    kafka.keep_running(session, stop, slot, ("ingest_blocked", 1))
    agreement.close()


class Ingest:
    """Lives as long as one consumer, and as the topics and the store stay the same."""

    def __init__(
        self,
        store: Store,
        offsets: list[Offsets],
        decoder: Decoder,
        topics: kafka.Topics,
        partitions: list[Partition],
        stack: ExitStack,
    ) -> None:
        settings = store.settings
        self._store, self._store_id, self._offsets = store, store.id, offsets
        self._decoder, self._topics = decoder, topics
        group = settings.group or f"{settings.namespace}.{store.id}"
        self._source = Source(settings, topics, partitions, group, len(offsets), stack)
        self._dead_letters = DeadLetters(settings, topics, stack)
        for each in offsets:
            each.writer.partitions = partitions
        self._upkeep = Upkeep([each.writer for each in offsets], topics, partitions)
        self._clocks, self._pace = Clocks(), Pace(time.time())
        self._ends: dict[Partition, int] = {}
        self._next_tick = 0.0

    @property
    def has_joined(self) -> bool:
        return self._source.membership.has_joined

    def try_step(self) -> bool:
        """False while Redis cannot count. After any doubt, reading resumes from where Redis stands."""
        try:
            self._step()
        except UnavailableError as error:
            self._source.drift()
            if not isinstance(error, StaleError):
                log.warning("Ingest is waiting", cause=str(error))
                self._source.poll(0.25)  # reads nothing, but keeps this consumer in its group
                return False
            log.info("Resuming from where Redis stands")
        return True

    def _step(self) -> None:
        if not self._source.membership.settle():
            return
        if self._source.adrift.is_set():
            self._resume()
        started = time.monotonic()
        is_tick = started >= self._next_tick
        if is_tick:
            self._next_tick = started + _TICK
            self._look_at_kafka()
        is_busy = self._upkeep.has_work or self._pace.has_backlog
        polled = self._source.poll(0.02 if is_busy else self._next_tick - started)
        if self._source.adrift.is_set():
            return
        for records in unpack(polled):
            self._count(self._decoder.decode(split(records)), self._targets(records))
            self._upkeep.step(self._source.mine, is_tick=False)
            if time.monotonic() > started + _LONGEST_STEP:
                self._source.seek({each: self._position(each).offset for each in polled})
                break
        if is_tick and self._source.mine:
            # Clocks move without records, and offsets pass the markers of transactions.
            idle = {each: self._target(each, self._source.offset(each), []) for each in self._source.mine}
            for offsets in self._offsets:
                offsets.writer.note(offsets.moves(moves := offsets.ahead_of(idle)))
                offsets.moved(moves)
            self._source.commit({each: self._position(each).offset for each in self._source.mine})
        if is_tick or self._pace.has_backlog:
            self._keep_pace()
        self._upkeep.step(self._source.mine, is_tick)
        if polled and not is_busy:
            time.sleep(max(started + _SHORTEST_STEP - time.monotonic(), 0))

    def _resume(self) -> None:
        source = self._source
        mine, truncated = source.take_assignment(), source.take_truncated()
        start_time = self._store.catalogs[0].start_time(self._store.settings.start_from)
        if self._store.id != self._store_id:
            raise RebuildError("the store has a new id")
        beginnings = self._topics.beginnings(mine)
        starts = source.starts(start_time, beginnings)
        source.confirm_topics()
        for offsets in self._offsets:
            offsets.resume(starts, beginnings, truncated)
        source.seek({partition: self._position(partition).offset for partition in mine})
        self._clocks, self._pace = Clocks(), Pace(time.time())
        self._next_tick = 0.0

    def _position(self, partition: Partition) -> Position:
        """That of the shard which is furthest behind."""
        return min(offsets.positions[partition.key] for offsets in self._offsets)

    def _targets(self, records: Records) -> Targets:
        """Where their partitions will stand once the records are counted."""
        times = np.split(
            record_times(records.times), records.partition.searchsorted(range(1, len(records.ends)))
        )
        return {
            partition: self._target(partition, end, some[:: len(some) // 64 + 1].tolist())
            for (partition, end), some in zip(records.ends.items(), times, strict=True)
        }

    def _target(self, partition: Partition, offset: int, times: list[int]) -> Position:
        old = self._position(partition)
        clock = self._clocks.advance(partition, old.clock, offset, times, time.time())
        return old._replace(place=offset << INDEX_BITS, clock=clock)

    def _count(self, batch: Batch, targets: Targets) -> None:
        stamp(batch, [targets[partition].clock for partition in batch.partitions], time.time())
        for offsets in self._offsets:
            chunks, left = offsets.writer.chunks(batch), targets
            for rows, done in zip(
                chunks, [*(int(each[0]) for each in chunks[1:]), len(batch.events)], strict=True
            ):
                reach = self._reach(batch, done, left)
                moves = offsets.ahead_of(reach)
                unread = rows[reached(batch, rows, offsets.positions)]
                offsets.writer.ingest(batch, unread, offsets.moves(moves), self._dead_letters.send)
                offsets.moved(moves)
                left = {each: at for each, at in left.items() if reach.get(each) != at}

    def _reach(self, batch: Batch, done: int, targets: Targets) -> Targets:
        """The positions after the batch's first `done` rows. One may lie inside a record."""
        if done == len(batch.events):
            return targets
        following = batch.events[done]
        current, *later = batch.partitions[following["partition"] :]
        inside = self._position(current)._replace(place=int(following["place"]))
        return {each: at for each, at in targets.items() if each not in later} | {current: inside}

    def _look_at_kafka(self) -> None:
        self._source.confirm_topics()
        asked_at = time.time()
        self._ends = self._topics.ends(self._source.partitions)
        self._clocks.saw_ends(self._ends, asked_at)

    def _keep_pace(self) -> None:
        positions = self._store.catalogs[0].shard.positions()
        window = self._store.in_force.attribution_window
        ahead, still = self._pace.look(positions, self._ends, window, time.time())
        self._source.hold_back(ahead)
        for partition, end in self._topics.readable_ends(still).items():
            if still[partition] < end:
                raise RebuildError(f"{partition.key} has lag and makes no progress", is_fault=True)
            self._pace.excuse(partition)  # it waits for a transaction to end
