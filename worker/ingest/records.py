"""Kafka records in columns.

kafka-python builds two objects for each record, which is a third or more of ingest's CPU. So it is
made to hand over each record batch whole, once it has checked its checksum and its transaction, and the
three fields that ingest needs are read from many batches at once.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from kafka.record.default_records import DefaultRecord
from kafka.record.util import decode_varint
from numpy.typing import NDArray

from worker.bandit.evidence import Ints
from worker.kafka.batches import Batch
from worker.schema.batch import Partition

_PIECE_BYTES = 4 << 20  # in hand at a time, however well a fetch was compressed
_Columns = tuple[Ints, Ints, Ints, list[bytes]]  # how many records each stands for; offsets, times, values
_head = attrgetter("records_count", "base_offset", "first_timestamp", "max_timestamp", "timestamp_type")


class Records(NamedTuple):
    """Each partition's records are together. A batch comes whole, so some may have been read before."""

    ends: dict[Partition, int]  # the offset that follows each partition's records
    partition: Ints  # position in `ends`
    offsets: Ints
    times: Ints  # milliseconds
    values: list[bytes]  # a null is empty


class Whole(Batch):
    """Passes for a batch of one record, whose value is the batch. Only `unpack` can read that."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        yield DefaultRecord(self.size_in_bytes, self.last_offset, 0, 0, None, self, [])

    def __len__(self) -> int:
        return 1

    def open(self) -> memoryview:
        """Its records end to end, decompressed. It does not keep them."""
        self._maybe_uncompress()
        data = memoryview(self._buffer)[self._pos :]
        del self._buffer
        return data


def unpack(polled: dict[Partition, list[Any]]) -> Iterator[Records]:
    """In pieces. It also takes ordinary records, which is how those of a format before Kafka 0.11 come."""

    def opened() -> Iterator[tuple[tuple[bool, int], Partition, Any, Any]]:
        size = 0
        for partition, some in polled.items():
            for record in some:
                is_whole = type(record.value) is Whole
                data = record.value.open() if is_whole else record.value or b""
                yield (is_whole, size // _PIECE_BYTES), partition, record, data
                size += len(data)

    for (is_whole, _), piece in groupby(opened(), key=lambda each: each[0]):
        _, partitions, records, data = zip(*piece, strict=True)
        ends = {partition: record.offset + 1 for partition, record in zip(partitions, records, strict=True)}
        numbers = {partition: number for number, partition in enumerate(ends)}
        sizes, offsets, times, values = (_of_batches if is_whole else _of_records)(records, data)
        yield Records(ends, np.repeat([numbers[each] for each in partitions], sizes), offsets, times, values)


def _of_records(records: Any, values: Any) -> _Columns:
    offsets, times = np.array([(record.offset, record.timestamp or 0) for record in records], np.intp).T
    return np.ones(len(records), np.intp), offsets, times, list(values)


def _of_batches(records: Any, opened: Any) -> _Columns:
    """A record is its length, a byte of attributes, the deltas of time and offset, key, value and headers."""
    data = b"".join(opened)
    starts, at, end = [], 0, len(data)
    while at < end:
        length, at = decode_varint(data, at)
        starts.append(at + 1)
        at += length
    raw, cursors = np.frombuffer(data, np.uint8), np.array(starts, np.intp)
    times, offsets, key_sizes = (_varints(raw, cursors) for _ in range(3))
    cursors += key_sizes.clip(0)
    value_sizes = _varints(raw, cursors).clip(0)
    values = [data[a:b] for a, b in zip(cursors.tolist(), (cursors + value_sizes).tolist(), strict=True)]

    heads = np.array([_head(record.value) for record in records], np.intp)
    _, base_offset, first_time, append_time, is_appended = np.repeat(heads, heads[:, 0], axis=0).T
    return heads[:, 0], base_offset + offsets, np.where(is_appended, append_time, first_time + times), values


def _varints(raw: NDArray[np.uint8], cursors: Ints) -> Ints:
    """The zigzag varint at each cursor, which moves past it."""
    found, going, shift = np.zeros(len(cursors), np.uint64), np.arange(len(cursors)), 0
    while len(going):
        byte = raw[cursors[going]]
        found[going] |= (byte & 127).astype(np.uint64) << shift
        cursors[going] += 1
        going, shift = going[byte > 127], shift + 7
    return (found >> 1).astype(np.intp) ^ -(found & 1).astype(np.intp)
