"""Reading and writing the experiments topic. Only its first partition is used, to keep one order."""

import time
from contextlib import ExitStack
from typing import Any

from kafka.errors import KafkaTimeoutError

from worker import kafka
from worker.backup.records import Contents
from worker.errors import UnavailableError
from worker.schema.batch import Partition
from worker.settings import Settings


class MissingTopicError(UnavailableError):
    """The topic does not exist, and this process cannot create it."""


class ExperimentsTopic:
    """Raises KafkaError, or UnavailableError."""

    def __init__(self, settings: Settings) -> None:
        self.name, self._settings = settings.topic("experiments"), settings
        self.contents = Contents()
        self._topics = kafka.Topics(settings)
        self._partition: Partition | None = None
        self._offset = 0
        # These two clients are made when they are needed, and closed by `rest`.
        self._consumer: Any = None
        self._producer: Any = None
        self._clients = ExitStack()

    @property
    def exists(self) -> bool:
        return self._partition is not None

    def rest(self) -> None:
        self._clients.close()
        self._consumer = self._producer = None

    def close(self) -> None:
        self.rest()
        self._topics.close()

    def may_lose_records(self) -> bool:
        """False too if this user may not see the topic's settings."""
        return self._topics.configs(self.name).get("cleanup.policy", "compact") != "compact"

    def create(self) -> None:
        if self.name != self._settings.default_topic("experiments"):
            raise MissingTopicError(f"the topic {self.name} does not exist")
        if refusal := self._topics.create("experiments"):
            raise MissingTopicError(f"the topic {self.name} could not be created: {refusal}")
        self._topics.admin.wait_for_topics([self.name])
        self.read()

    def read(self) -> None:
        """Brings `contents` up to the topic's end."""
        partition = next(iter(self._topics.partitions([self.name])), None)
        end = self._topics.ends([partition])[partition] if partition else 0
        if partition != self._partition or end < self._offset:  # it was made anew, or has lost records
            self.rest()
            self._partition, self._offset, self.contents = partition, 0, Contents()
        if partition and self._offset < end:
            self._read_to(kafka.address_of(partition), end)

    def _read_to(self, address: Any, end: int) -> None:
        if not self._consumer:
            self._consumer = kafka.consumer(
                self._settings, auto_offset_reset="earliest", fetch_max_wait_ms=100
            )
            self._clients.callback(kafka.close, self._consumer)
            self._consumer.assign([address])
            self._consumer.seek(address, self._offset)
        deadline = time.monotonic() + kafka.STALL_SECONDS
        while self._offset < end:
            for record in self._consumer.poll(timeout_ms=200).get(address, ()):
                self.contents.add(record.key, record.value)
                deadline = time.monotonic() + kafka.STALL_SECONDS
            if time.monotonic() > deadline:
                raise KafkaTimeoutError(f"no records came from {self.name}")
            self._offset = self._consumer.position(address, kafka.TIMEOUT_MS) or self._offset

    def write(self, records: dict[bytes, bytes | None]) -> None:
        """Returns once Kafka has them all. None is a tombstone."""
        if records and not self._producer:
            self._producer = kafka.producer(self._settings, acks="all")
            self._clients.callback(kafka.close, self._producer)
        for sent in [
            self._producer.send(self.name, value, key, partition=0) for key, value in records.items()
        ]:
            sent.get()
