"""The consumer of the event topics: its partitions, and where each is read from."""

import threading
from contextlib import ExitStack
from typing import Any

from kafka import OffsetAndMetadata
from kafka.errors import LogTruncationError, OffsetOutOfRangeError

from worker import kafka
from worker.kafka import RebuildError, address_of
from worker.schema.batch import Partition
from worker.settings import Settings


class _Membership(kafka.Membership):
    """Reads nothing of a new assignment until Redis has said where from."""

    def __init__(self, consumer: Any, topics: list[str], adrift: threading.Event) -> None:
        self._adrift = adrift
        super().__init__(consumer, topics)

    def on_partitions_revoked(self, revoked: Any) -> None:
        super().on_partitions_revoked(revoked)
        self._adrift.set()

    def on_partitions_assigned(self, assigned: Any) -> None:
        super().on_partitions_assigned(assigned)
        self.consumer.pause(*assigned)
        for address in assigned:
            self.consumer.seek(address, 0)  # or the consumer would ask Kafka where to resume
        self._adrift.set()


class Source:
    def __init__(
        self,
        settings: Settings,
        topics: kafka.Topics,
        partitions: list[Partition],
        group: str,
        shards: int,
        stack: ExitStack,
    ) -> None:
        self._settings, self._topics = settings, topics
        self.partitions = partitions
        self._by_address = {address_of(partition): partition for partition in partitions}
        # A commit has a fixed cost, and a fetch is one commit for each shard. A process with few partitions
        # would otherwise make many small ones.
        most_bytes = min(shards, 4) << 20
        self._consumer = kafka.consumer(
            settings, raw=True, group_id=group, max_partition_fetch_bytes=most_bytes
        )
        stack.callback(kafka.close, self._consumer)
        # Set while the consumer's positions are not Redis's. What it reads meanwhile is thrown away.
        self.adrift = threading.Event()
        self.membership = _Membership(
            self._consumer, sorted({each.topic for each in partitions}), self.adrift
        )
        self.mine: list[Partition] = []
        self._committed: dict[Partition, int] = {}
        # The new ends of partitions whose tail Kafka has lost.
        self._truncated: dict[Partition, int] = {}

    def poll(self, timeout: float) -> dict[Partition, list[Any]]:
        try:
            records = self._consumer.poll(timeout_ms=timeout * 1000)
        except (OffsetOutOfRangeError, LogTruncationError) as error:
            self.confirm_topics()
            self._truncated = self._topics.ends(self.mine)
            for address, diverges in getattr(error, "divergent_offsets", {}).items():
                if diverges:
                    self._truncated[self._by_address[address]] = diverges.offset
            self.drift()
            return {}
        if not records or self.adrift.is_set():
            return {}
        self.confirm_topics()
        return {self._by_address[address]: some for address, some in records.items()}

    def confirm_topics(self) -> None:
        """A fetch names its topic, not the topic's id. Only this shows whose records those were."""
        if self._topics.partitions(self._settings.event_topics) != self.partitions:
            raise RebuildError("an event topic has come, gone or grown")

    def drift(self) -> None:
        self._consumer.pause(*self._consumer.assignment())
        self.adrift.set()

    def take_assignment(self) -> list[Partition]:
        self.adrift.clear()
        assigned = self._consumer.assignment()
        if not assigned <= self._by_address.keys():
            raise RebuildError("an event topic has grown")
        self.mine = sorted(self._by_address[address] for address in assigned)
        return self.mine

    def take_truncated(self) -> dict[Partition, int]:
        """Once only: those ends are soon out of date, and going back to one would count events again."""
        truncated, self._truncated = self._truncated, {}
        return truncated

    def starts(self, moment: float, beginnings: dict[Partition, int]) -> dict[Partition, int]:
        """Each partition's first offset from that time on."""
        if not moment or not self.mine:
            return beginnings
        ends = self._topics.readable_ends(self.mine)
        found = self._consumer.offsets_for_times({address_of(each): moment * 1000 for each in self.mine})
        return {each: at.offset if (at := found[address_of(each)]) else ends[each] for each in self.mine}

    def seek(self, offsets: dict[Partition, int]) -> None:
        for partition, offset in offsets.items():
            self._consumer.seek(address_of(partition), offset)
        self.hold_back(set())

    def hold_back(self, ahead: set[Partition]) -> None:
        if not self.adrift.is_set():
            self._consumer.pause(*(address_of(each) for each in self.mine if each in ahead))
            self._consumer.resume(*(address_of(each) for each in self.mine if each not in ahead))

    def offset(self, partition: Partition) -> int:
        """The next offset to read. It also passes transaction markers and aborted records."""
        return int(self._consumer.position(address_of(partition), kafka.TIMEOUT_MS) or 0)

    def commit(self, offsets: dict[Partition, int]) -> None:
        if offsets != self._committed:
            self._committed = offsets
            committed = {
                address_of(each): OffsetAndMetadata(offset, "", -1) for each, offset in offsets.items()
            }
            self._consumer.commit_async(committed, callback=self._note_commit)

    def _note_commit(self, offsets: Any, response: Any) -> None:
        if isinstance(response, Exception):
            self._committed = {}
