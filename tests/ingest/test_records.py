"""Whole batches against kafka-python's own reading of the same bytes."""

import struct
import time
import tracemalloc
from operator import attrgetter
from types import SimpleNamespace

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka import TopicPartition, codec
from kafka.consumer.fetcher import Fetcher
from kafka.protocol.consumer import IsolationLevel
from kafka.record.default_records import DefaultRecordBatch
from kafka.record.memory_records import MemoryRecords, MemoryRecordsBuilder
from kafka.record.util import calc_crc32c, encode_varint

from tests.support import eventually
from worker.ingest.records import unpack
from worker.kafka import Unreadable
from worker.kafka.fetches import take_over_fetches
from worker.schema.batch import Partition

some_bytes = st.none() | st.binary(max_size=4) | st.integers(0, 20_000).map(lambda size: b"\x81" * size)
headers = st.lists(st.tuples(st.text(max_size=3), st.binary(max_size=3)), max_size=2)
records = st.lists(st.tuples(st.integers(0, 2**45), some_bytes, some_bytes, headers), min_size=1, max_size=4)
# Format 1 is that of Kafka before 0.11.
batches = st.lists(
    st.tuples(st.sampled_from([(2, number) for number in range(5)] + [(1, 0)]), records), max_size=3
)


def log_of(batches):
    log, offset = b"", 2**33
    for (magic, number), some in batches:
        builder = MemoryRecordsBuilder(magic, number, 1 << 30, offset=0 if magic == 2 else offset)
        for at, key, value, said in some:
            builder.append(at, key, value, said if magic == 2 else [])
        builder.close()
        log += struct.pack(">q", offset) + bytes(builder.buffer())[8:]
        offset += len(some) + 100
    return log


def poll(log, reader="raw", offset=0):
    """All that the log gives the library's own reader, the worker's reader of records, or that of batches."""
    fetcher = SimpleNamespace(PartitionRecords=Fetcher.PartitionRecords, _append=None)
    if reader != "library":
        take_over_fetches(SimpleNamespace(_fetcher=fetcher), raw=reader == "raw")
    address, committed, found = TopicPartition("topic", 0), IsolationLevel.READ_COMMITTED, []
    for _ in range(2):  # a batch that fails its checksum is fetched again
        fetched = fetcher.PartitionRecords(offset, address, MemoryRecords(log), isolation_level=committed)
        while fetched:
            found += fetched.take()
        offset = fetched.next_fetch_offset
    return found


def values_of(log, offset=0):
    return [
        value for piece in unpack({Partition("t", 0, ""): poll(log, "raw", offset)}) for value in piece.values
    ]


def batch_of(body, count, codec=0):
    rest = struct.pack(">hiqqqhii", codec, count - 1, 5, 5, -1, -1, -1, count) + body
    return struct.pack(">qiibI", 0, 9 + len(rest), 0, 2, calc_crc32c(rest)) + rest


def record_of(offset, value):
    def varint(number):
        encode_varint(number, (written := bytearray()).append)
        return bytes(written)

    body = b"\0\0" + varint(offset) + varint(-1) + varint(len(value)) + value + b"\0"
    return varint(len(body)) + body


@given(st.lists(batches, min_size=1, max_size=3))
@settings(derandomize=True, deadline=None, max_examples=150)
def test_whole_batches_read_as_the_library_reads_their_records(partitions):
    logs = {Partition("topic", number, "id"): log_of(some) for number, some in enumerate(partitions)}
    wanted = [
        (partition, record.offset, record.timestamp, record.value or b"")
        for partition, log in logs.items()
        for record in poll(log, "library")
    ]
    found = []
    for piece in unpack({partition: poll(log) for partition, log in logs.items()}):
        own = [list(piece.ends)[number] for number in piece.partition]
        assert piece.ends == dict(zip(own, piece.offsets + 1, strict=True))
        found += zip(own, piece.offsets, piece.times, piece.values, strict=True)
    assert found == wanted
    fields = attrgetter("offset", "timestamp", "key", "value", "headers")
    for log in logs.values():
        assert list(map(fields, poll(log, "records"))) == list(map(fields, poll(log, "library")))


ENCODERS = [bytes, codec.gzip_encode, codec.snappy_encode, codec.lz4_encode, codec.zstd_encode]


@given(st.integers(0, 4), st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=4), st.booleans())
@settings(derandomize=True, deadline=None, max_examples=1000)
def test_reading_gets_past_a_batch_whatever_it_holds(number, changes, before_compression):
    def changed(data):
        data = bytearray(data)
        for at, byte in changes:
            data[at % len(data)] = byte
        return bytes(data)

    body = b"".join(record_of(offset, b"event") for offset in range(3))
    body = ENCODERS[number](changed(body)) if before_compression else changed(ENCODERS[number](body))
    log = batch_of(body, 3, number) + log_of([((2, 0), [(0, None, b"after", [])])])
    for values in (values_of(log), [record.value for record in poll(log, "records")]):
        assert values[-1] == b"after"
        assert 2 <= len(values) <= 4


@pytest.mark.parametrize("number", range(1, 5))
def test_each_codec_is_opened_in_bounded_memory_and_from_any_offset(number):
    sizes = [40 << 20, *[1 << 20] * 40]
    body = b"".join(record_of(offset, b"%02d" % offset + b" " * size) for offset, size in enumerate(sizes))
    log = batch_of(ENCODERS[number](body), len(sizes), number)
    polled = {Partition("topic", 0, "id"): poll(log)}
    tracemalloc.start()
    found = [(type(value), value[:2]) for piece in unpack(polled) for value in piece.values]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == [(Unreadable, b"00"), *((bytes, b"%02d" % offset) for offset in range(1, 41))]
    assert peak < 36 << 20
    assert [value[:2] for value in values_of(log, offset=39)] == [b"39", b"40"]


def test_what_lies_past_the_limit_of_a_batch_is_refused_as_one():
    packer, value = zstandard.ZstdCompressor(1).compressobj(), b" " * 15_000_000
    body = b"".join(packer.compress(record_of(offset, value)) for offset in range(80)) + packer.flush()
    *read, rest = values_of(batch_of(body, 80, codec=4), offset=70)
    assert read == [value]  # 71 of them fit in 1 GiB
    assert rest.problem.code == "too_large"
    assert "1073741824 bytes" in rest.problem.message


def test_a_snappy_block_that_is_too_large_to_open_is_refused():
    body = codec.snappy_encode(record_of(0, b" " * (33 << 20)), xerial_compatible=False)
    assert [value.problem.code for value in values_of(batch_of(body, 1, codec=2))] == ["too_large"]


def test_a_marker_that_compaction_has_emptied_is_passed():
    flags = DefaultRecordBatch.CONTROL_MASK | DefaultRecordBatch.TRANSACTIONAL_MASK
    rest = struct.pack(">hiqqqhii", flags, 0, -1, -1, 7, 0, -1, 0)  # of producer 7, without records
    marker = struct.pack(">qiibI", 0, 9 + len(rest), 0, 2, calc_crc32c(rest)) + rest
    log = marker + log_of([((2, 0), [(0, None, b"after", [])])])
    (piece,) = unpack({Partition("topic", 0, "id"): poll(log)})
    assert piece.values == [b"after"]


def test_a_well_compressed_fetch_is_opened_a_piece_at_a_time():
    log = log_of([((2, 4), [(0, None, b" " * 1_000_000, [])])] * 50)
    sizes = [len(piece.values) for piece in unpack({Partition("topic", 0, "id"): poll(log)})]
    assert len(log) < 100_000
    assert sum(sizes) == 50
    assert max(sizes) <= 5


@pytest.mark.parametrize(("stamped_by", "reward"), [("CreateTime", 0), ("LogAppendTime", 1)])
def test_the_window_goes_by_the_timestamps_that_the_topic_keeps(site, stamped_by, reward):
    for topic in ("impressions", "rewards"):
        site.create_topic(topic, configs={"message.timestamp.type": stamped_by})
    event = {"experiment": "home", "decision_id": 1, "arm": "a", "reward": 1}
    site.send("impressions", event, at=time.time() - 7200)
    site.send("rewards", event)
    worker = site.serve()
    eventually(lambda: worker.metrics().total("bandit_events_read_total"), 2)
    assert worker.counts("home") == {"a": (1, reward)}
