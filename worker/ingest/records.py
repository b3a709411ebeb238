"""Kafka records in columns, a piece of bounded size at a time.

An object for each record would be a third or more of ingest's CPU. So the consumer hands over raw batches,
and the three fields that ingest needs are read from many batches at once.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.bandit.evidence import Bools, Ints
from worker.kafka.batches import RawBatch, Record, Span
from worker.schema.batch import Partition
from worker.schema.limits import KEY_AND_HEADER_BYTES

# A piece holds at most this much, and one record more, however well its batches were compressed.
_PIECE_BYTES, _PIECE_EVENTS = 4 << 20, 100_000
_LONGEST_VARINT = 10
# How many records each part has; their offsets, times and values; and which values may be arrays.
_Columns = tuple[Ints, Ints, Ints, list[bytes], Bools]
_head = attrgetter("base_offset", "last_offset_delta", "first_timestamp", "max_timestamp", "timestamp_type")


class Records(NamedTuple):
    """Each partition's records are together."""

    ends: dict[Partition, int]  # the offset that follows each partition's records
    partition: Ints  # position in `ends`
    offsets: Ints
    times: Ints  # milliseconds
    values: list[bytes]  # a null is empty; that of a record which cannot be read is a `kafka.Unreadable`


def unpack(polled: dict[Partition, list[RawBatch]]) -> Iterator[Records]:
    """Decompresses no more than the next piece needs. A piece may end inside a batch."""
    partitions = list(polled)

    def opened() -> Iterator[tuple[tuple[bool, int], int, Any]]:
        size = 0
        for number, batches in enumerate(polled.values()):
            for batch in batches:
                for part in batch.parts():
                    yield (type(part) is Span, size // _PIECE_BYTES), number, part
                    size += part.size

    for (are_spans, _), piece in groupby(opened(), key=lambda each: each[0]):
        _, numbers, parts = zip(*piece, strict=True)
        sizes, offsets, times, values, are_arrays = _of_spans(parts) if are_spans else _of_records(parts)
        owners = np.repeat(numbers, sizes)
        for start, end in pairwise(_cuts(values, are_arrays)):
            used, firsts = np.unique(owners[start:end], return_index=True)
            own = used.searchsorted(owners[start:end])
            lasts = np.maximum.reduceat(offsets[start:end], firsts).tolist()
            ends = {partitions[number]: last + 1 for number, last in zip(used.tolist(), lasts, strict=True)}
            yield Records(ends, own, offsets[start:end], times[start:end], values[start:end])


def _cuts(values: list[bytes], are_arrays: Bools) -> list[int]:
    """Where to cut the values so that no piece has too many events. An array has a comma between each two."""
    most, rows = np.ones(len(values), np.intp), np.flatnonzero(are_arrays)
    most[rows] = [1 + values[row].count(b",") for row in rows.tolist()]
    if most.sum() <= _PIECE_EVENTS:
        return [0, len(values)]
    pieces = (np.cumsum(most) - most) // _PIECE_EVENTS
    return [*np.unique(pieces, return_index=True)[1].tolist(), len(values)]


def _of_records(records: Sequence[Record]) -> _Columns:
    offsets, times = np.array([(record.offset, record.timestamp) for record in records], np.intp).T
    values = [b"" if record.value is None else record.value for record in records]
    return np.ones(len(records), np.intp), offsets, times, values, np.ones(len(records), bool)


def _of_spans(spans: Sequence[Span]) -> _Columns:
    """What `RawBatch.parse` does for one record, done for all at once."""
    data = b"".join([span.data for span in spans])
    heads = np.array([(len(span.starts), span.size, *_head(span.batch.fetched)) for span in spans], np.intp)
    counts, span_ends = heads[:, 0], heads[:, 1].cumsum()
    starts = np.fromiter(chain.from_iterable(span.starts for span in spans), np.intp, counts.sum())
    starts += np.repeat(span_ends - heads[:, 1], counts)
    base_offset, last_delta, first_time, append_time, is_appended = np.repeat(heads[:, 2:], counts, axis=0).T

    raw, cursors = np.frombuffer(data, np.uint8), starts.copy()
    lengths = _varints(raw, cursors)
    ends = cursors + lengths
    cursors += 1  # the attributes
    time_deltas, deltas, key_sizes = (_varints(raw, cursors) for _ in range(3))
    cursors += key_sizes.clip(0, len(data))
    value_sizes = _varints(raw, cursors).clip(0, len(data))
    value_ends = cursors + value_sizes
    values = [data[a:b] for a, b in zip(cursors.tolist(), value_ends.tolist(), strict=True)]
    offsets, times = base_offset + deltas, np.where(is_appended, append_time, first_time + time_deltas)

    owners = np.repeat(np.arange(len(spans)), counts)
    is_odd = (value_ends >= ends) | (lengths - value_sizes > KEY_AND_HEADER_BYTES - _LONGEST_VARINT)
    for row in np.flatnonzero(is_odd | (deltas < 0) | (deltas > last_delta)).tolist():
        record = spans[owners[row]].batch.parse(data[starts[row] : ends[row]])
        offsets[row], values[row] = record.offset, b"" if record.value is None else record.value
    return counts, offsets, times, values, raw.take(cursors, mode="clip") != ord("{")


def _varints(raw: NDArray[np.uint8], cursors: Ints) -> Ints:
    """The zigzag varint at each cursor, which moves past it. In a malformed record it may be anything."""
    found, going, shift = np.zeros(len(cursors), np.uint64), np.arange(len(cursors)), 0
    while len(going) and shift < 7 * _LONGEST_VARINT:
        byte = raw.take(cursors[going], mode="clip")
        found[going] |= (byte & 127).astype(np.uint64) << shift
        cursors[going] += 1
        going, shift = going[byte > 127], shift + 7
    return (found >> 1).astype(np.intp) ^ -(found & 1).astype(np.intp)
