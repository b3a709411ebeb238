"""Whole batches against kafka-python's own reading of the same bytes."""

import struct
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka import TopicPartition
from kafka.consumer.fetcher import Fetcher
from kafka.protocol.consumer import IsolationLevel
from kafka.record.default_records import DefaultRecordBatch
from kafka.record.memory_records import MemoryRecords, MemoryRecordsBuilder
from kafka.record.util import calc_crc32c

from tests.support import eventually
from worker.ingest.records import Whole, unpack
from worker.kafka.batches import read_batches_as
from worker.schema.batch import Partition

some_bytes = st.none() | st.binary(max_size=4) | st.integers(0, 20_000).map(lambda size: b"\x81" * size)
headers = st.lists(st.tuples(st.text(max_size=3), st.binary(max_size=3)), max_size=2)
records = st.lists(st.tuples(st.integers(0, 2**45), some_bytes, some_bytes, headers), min_size=1, max_size=4)
# Format 1 is that of Kafka before 0.11.
batches = st.lists(
    st.tuples(st.sampled_from([(2, codec) for codec in range(5)] + [(1, 0)]), records), max_size=3
)


def log_of(batches):
    log, offset = b"", 2**33
    for (magic, codec), some in batches:
        builder = MemoryRecordsBuilder(magic, codec, 1 << 30, offset=0 if magic == 2 else offset)
        for at, key, value, said in some:
            builder.append(at, key, value, said if magic == 2 else [])
        builder.close()
        log += struct.pack(">q", offset) + bytes(builder.buffer())[8:]
        offset += len(some) + 100
    return log


def poll(log, whole):
    consumer = SimpleNamespace(_fetcher=SimpleNamespace(PartitionRecords=Fetcher.PartitionRecords))
    if whole:
        read_batches_as(Whole, consumer)
    address, committed = TopicPartition("topic", 0), IsolationLevel.READ_COMMITTED
    return consumer._fetcher.PartitionRecords(
        0, address, MemoryRecords(log), isolation_level=committed
    ).take()


@given(st.lists(batches, min_size=1, max_size=3))
@settings(derandomize=True, deadline=None, max_examples=150)
def test_whole_batches_read_as_the_library_reads_their_records(partitions):
    logs = {Partition("topic", number, "id"): log_of(some) for number, some in enumerate(partitions)}
    wanted = [
        (partition, record.offset, record.timestamp, record.value or b"")
        for partition, log in logs.items()
        for record in poll(log, whole=False)
    ]
    found = []
    for piece in unpack({partition: poll(log, whole=True) for partition, log in logs.items()}):
        own = [list(piece.ends)[number] for number in piece.partition]
        assert piece.ends == dict(zip(own, piece.offsets + 1, strict=True))
        found += zip(own, piece.offsets, piece.times, piece.values, strict=True)
    assert found == wanted


def test_a_marker_that_compaction_has_emptied_is_passed():
    flags = DefaultRecordBatch.CONTROL_MASK | DefaultRecordBatch.TRANSACTIONAL_MASK
    rest = struct.pack(">hiqqqhii", flags, 0, -1, -1, 7, 0, -1, 0)  # of producer 7, without records
    marker = struct.pack(">qiibI", 0, 9 + len(rest), 0, 2, calc_crc32c(rest)) + rest
    log = marker + log_of([((2, 0), [(0, None, b"after", [])])])
    (piece,) = unpack({Partition("topic", 0, "id"): poll(log, whole=True)})
    assert piece.values == [b"after"]


def test_a_well_compressed_fetch_is_opened_a_piece_at_a_time():
    log = log_of([((2, 4), [(0, None, b" " * 1_000_000, [])])] * 50)
    sizes = [len(piece.values) for piece in unpack({Partition("topic", 0, "id"): poll(log, whole=True)})]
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
