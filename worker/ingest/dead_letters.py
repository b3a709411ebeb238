"""The dead-letter topic. A letter's value is the event's own bytes; its headers say where it was, and why."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import structlog
from kafka.errors import MessageSizeTooLargeError

from worker import kafka
from worker.ingest.acceptance import Refusals
from worker.ingest.writer import places
from worker.schema.batch import INDEX_BITS, Batch, Partition, split_place
from worker.schema.limits import DEAD_LETTER_BYTES
from worker.settings import Settings

log = structlog.get_logger()
_SHORT_LETTER_BYTES = 1000
_LETTERS_IN_FLIGHT = 5000  # the producer's own buffer has no bound


class Letter(NamedTuple):
    partition: Partition
    place: int
    time: int
    reason: str
    message: str
    value: bytes
    is_cut: bool


class DeadLetters:
    def __init__(self, settings: Settings, topics: kafka.Topics, stack: ExitStack) -> None:
        self._settings, self._topics, self._stack = settings, topics, stack
        self._producer: Any = None

    def send(self, batch: Batch, refusals: Refusals) -> None:
        """Returns once Kafka has them all."""
        if self._producer is None:
            self._topics.ensure("dead-letters")
            self._producer = kafka.producer(self._settings)
            self._stack.callback(kafka.close, self._producer)
        topic, letters = self._settings.topic("dead-letters"), list[Callable[[int], Any]]()
        for (row, problem), (partition, place) in zip(
            refusals.items(), places(batch, list(refusals)), strict=True
        ):
            value, (offset, index) = batch.values[row], split_place(place)
            size = value.size if isinstance(value, kafka.Unreadable) else len(value)
            headers = {
                "reason": problem.code,
                "message": problem.message[:1000],
                "topic": partition.topic,
                "partition": partition.number,
                "offset": offset,
                "index": index,
                "timestamp": batch.events["time"][row],
                "topic_id": partition.topic_id,
            }
            start = bytes(memoryview(value)[:DEAD_LETTER_BYTES])
            letters.append(partial(self._write, partition, headers, start, size))
            if len(letters) == _LETTERS_IN_FLIGHT:
                self._deliver(letters)
        self._deliver(letters)
        reasons = Counter(problem.code for problem in refusals.values())
        log.warning("Events went to the dead letters", topic=topic, **reasons)

    def _write(self, partition: Partition, said: dict[str, Any], start: bytes, size: int, most: int) -> Any:
        said = said | ({"truncated_from": size} if size > len(start := start[:most]) else {})
        headers = [(name, str(text).encode(errors="replace")) for name, text in said.items()]
        return self._producer.send(
            self._settings.topic("dead-letters"), start, partition.key.encode(), headers
        )

    def _deliver(self, letters: list[Callable[[int], Any]]) -> None:
        """Empties the list. A letter too large for the topic is cut shorter: it must not stop ingest."""
        sent = [write(DEAD_LETTER_BYTES) for write in letters]
        self._producer.flush()
        for write, future in zip(letters, sent, strict=True):
            try:
                future.get()
            except MessageSizeTooLargeError:
                write(_SHORT_LETTER_BYTES).get()
        letters.clear()


def read_letters(settings: Settings) -> Iterator[list[Letter]]:
    """All that the topic holds now, in pages. An event may have more than one letter."""
    for records in kafka.read_to_end(settings, [settings.topic("dead-letters")]):
        letters = []
        for record in (record for some in records.values() for record in some):
            try:
                said = {name: value.decode() for name, value in record.headers}
                letters.append(
                    Letter(
                        Partition(said["topic"], int(said["partition"]), said["topic_id"]),
                        (int(said["offset"]) << INDEX_BITS) + int(said["index"]),
                        int(said["timestamp"]),
                        said["reason"],
                        said["message"],
                        record.value or b"",
                        "truncated_from" in said,
                    )
                )
            except (KeyError, ValueError, AttributeError):
                log.warning("Passing over a record that is not a dead letter", offset=record.offset)
        yield letters
