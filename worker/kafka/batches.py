"""Opening a record batch in bounded memory. Whatever its bytes are, reading ends and gets past it.

A record is its length, a byte of attributes, the deltas of its time and offset, its key, value and headers.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from kafka.errors import KafkaError
from kafka.record.util import decode_varint

from worker.kafka.compression import CorruptError, TooLargeError, decompress
from worker.schema.limits import BATCH_BYTES, DEAD_LETTER_BYTES, KEY_AND_HEADER_BYTES, RECORD_BYTES
from worker.schema.requests import Problem

_HEADER_BYTES = 61  # of a batch
_SHORTEST_RECORD = 6
_LONGEST_RECORD = RECORD_BYTES + KEY_AND_HEADER_BYTES
_LONGEST_VARINT = 10


class Unreadable(bytes):
    """The value of a record that could not be read: its first bytes, with its whole `size` and the reason."""

    problem: Problem
    size: int

    def __new__(cls, start: bytes, size: int, error: Exception) -> "Unreadable":
        self = super().__new__(cls, start[:DEAD_LETTER_BYTES])
        self.problem = Problem("too_large" if isinstance(error, TooLargeError) else "corrupt", str(error))
        self.size = size
        return self


class Record(NamedTuple):
    topic: str
    partition: int
    offset: int
    timestamp: int  # milliseconds
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]
    size: int  # how many bytes were decompressed to read it


class Span(NamedTuple):
    """Records of one batch that follow each other, decompressed but not parsed."""

    batch: "RawBatch"
    data: bytes
    starts: list[int]  # where each record's length is in `data`. The last record ends where `data` does.

    @property
    def size(self) -> int:
        return len(self.data)


class RawBatch(NamedTuple):
    """A batch as it was fetched. Records before `first_wanted` have been read already, and are left out."""

    topic: str
    partition: int
    offset: int  # of its last record
    first_wanted: int
    is_intact: bool  # by its checksum
    fetched: Any  # kafka-python's object

    def records(self) -> Iterator[Record]:
        for part in self.parts():
            if isinstance(part, Record):
                yield part
            else:
                for start, end in zip(part.starts, [*part.starts[1:], part.size], strict=True):
                    yield self.parse(part.data[start:end])

    def parts(self) -> Iterator[Span | Record]:
        """If the batch cannot be read to its end, one last record stands for all the rest."""
        batch = self.fetched
        try:
            if not self.is_intact:
                raise CorruptError("the batch fails its checksum")
            yield from self._spans() if batch.magic >= 2 else self._legacy_records()
        except (CorruptError, TooLargeError) as error:
            message = f"{error}; this stands for its unread records, at offsets {batch.base_offset} and up"
            value = Unreadable(
                bytes(batch._buffer[:DEAD_LETTER_BYTES]), len(batch._buffer), type(error)(message)
            )
            cost = BATCH_BYTES if self.is_intact else value.size  # at worst
            time = getattr(batch, "max_timestamp", 0)
            yield Record(self.topic, self.partition, self.offset, time, None, value, [], cost)

    def _spans(self) -> Iterator[Span | Record]:
        batch = self.fetched
        chunks = decompress(batch.compression_type, memoryview(batch._buffer)[_HEADER_BYTES:])
        data, needed, left = b"", 1, batch.records_count
        while left > 0:
            if needed > _LONGEST_RECORD:
                record = self.parse(data := _extend(data, 2 * DEAD_LETTER_BYTES, chunks), needed)
                data, needed, left = _skip(data, needed, chunks), 0, left - 1
                if record.offset >= self.first_wanted:
                    yield record
                continue
            data = _extend(data, needed, chunks)
            starts, end, needed = _whole_records(data, left)
            left -= len(starts)
            if self.first_wanted > batch.base_offset:
                starts = self._wanted(data, starts)
            whole, data = data[:end], data[end:]
            if starts:
                yield Span(self, whole, starts)

    def _wanted(self, data: bytes, starts: list[int]) -> list[int]:
        def offset_at(start: int) -> int:
            return self.parse(data[start : start + 4 * _LONGEST_VARINT]).offset

        return starts[bisect_left(starts, self.first_wanted, key=offset_at) :]

    def parse(self, data: bytes, size: int = 0) -> Record:
        """The record in `data`. If it is too large to hold, `data` is its start and `size` its size."""
        batch, size = self.fetched, size or len(data)
        offset, time, key, headers = self.offset, batch.max_timestamp, None, []
        value: bytes | None = data
        try:
            time_delta, at = decode_varint(data, decode_varint(data, 0)[1] + 1)
            offset_delta, at = decode_varint(data, at)
            if not 0 <= offset_delta <= batch.last_offset_delta:
                raise CorruptError("the record's offset lies outside its batch")
            offset = batch.base_offset + offset_delta
            time = time if batch.timestamp_type else min(max(batch.first_timestamp + time_delta, -1), 2**62)
            key, at = _field(data, at)
            value, at = _field(data, at)
            if size > len(data) or size - len(value or b"") > KEY_AND_HEADER_BYTES:
                raise TooLargeError
            count, at = decode_varint(data, at)
            for _ in range(count):
                name, at = _field(data, at)
                text, at = _field(data, at)
                headers.append(((name or b"").decode(errors="replace"), text))
            if at != size:
                raise CorruptError("the record's fields do not add up to its length")
        except (ValueError, IndexError) as error:
            cause: Exception = CorruptError(f"the record is malformed: {error}")
            if size > len(data) or isinstance(error, TooLargeError):
                cause = TooLargeError(
                    f"the record has {size} bytes; the limits are {RECORD_BYTES} for its value, "
                    f"and {KEY_AND_HEADER_BYTES} for its key and headers"
                )
            key = key if len(key or b"") < DEAD_LETTER_BYTES else None
            value, headers = Unreadable(value or b"", size, cause), []
        return Record(self.topic, self.partition, offset, time, key, value, headers, size)

    def _legacy_records(self) -> Iterator[Record]:
        """The formats before Kafka 0.11. The library opens such a batch whole, so it is measured first."""
        batch = self.fetched
        try:
            # Format 0 wrote LZ4 with a wrong checksum, which only the library knows how to pass.
            if batch.compression_type and (batch.magic, batch.compression_type) != (0, batch.CODEC_LZ4):
                _, packed = batch._read_key_value(batch.KEY_OFFSET_V1 if batch.magic else batch.KEY_OFFSET_V0)
                if sum(map(len, decompress(batch.compression_type, memoryview(packed)))) > RECORD_BYTES:
                    raise TooLargeError(f"the batch, in an old format, holds over {RECORD_BYTES} bytes")
            for each in batch:
                if each.offset >= self.first_wanted:
                    place = self.topic, self.partition, each.offset
                    yield Record(*place, each.timestamp or 0, each.key, each.value, [], each.size_in_bytes)
        except (KafkaError, struct.error, AssertionError, IndexError, TypeError, RuntimeError) as error:
            raise CorruptError(f"the batch is malformed: {error}") from None


def _field(data: bytes, at: int) -> tuple[bytes | None, int]:
    """The bytes that follow their length, which is -1 for a null; and where they end."""
    size, at = decode_varint(data, at)
    return (None, at) if size < 0 else (data[at : at + size], at + size)


def _whole_records(data: bytes, most: int) -> tuple[list[int], int, int]:
    """Where the whole records start, where the last of them ends, and how many bytes the next one needs."""
    starts: list[int] = []
    at, size = 0, len(data)
    try:
        for _ in range(most):
            # This runs for every record, so the lengths of one and two bytes are decoded in place.
            if (first := data[at]) < 128:
                length, body = first >> 1, at + 1
            elif (second := data[at + 1]) < 128:
                length, body = (first & 127) >> 1 | second << 6, at + 2
            else:
                length, body = decode_varint(data, at)
            if length < _SHORTEST_RECORD:
                raise ValueError
            if (end := body + length) > size:
                return starts, at, end - at
            starts.append(at)
            at = end
    except IndexError:  # the next length is not all there
        return starts, at, size - at + 1
    except ValueError:
        if not starts:  # or those are handed over first, and the next call comes to this
            raise CorruptError("a record's length is impossible") from None
    return starts, at, 0


def _next_chunk(chunks: Iterator[bytes]) -> bytes:
    if (chunk := next(chunks, None)) is None:
        raise CorruptError("the batch ends before its last record does")
    return chunk


def _extend(data: bytes, size: int, chunks: Iterator[bytes]) -> bytes:
    """The data and what follows it, at least that many bytes."""
    parts, missing = [data] if data else [], size - len(data)
    while missing > 0:
        parts.append(_next_chunk(chunks))
        missing -= len(parts[-1])
    return b"".join(parts)


def _skip(data: bytes, size: int, chunks: Iterator[bytes]) -> bytes:
    """What is left of the chunk in which that many bytes end."""
    while size > len(data):
        size, data = size - len(data), _next_chunk(chunks)
    return data[size:]
