"""Counting without Kafka: the worker's own decoder, writer and scripts, on records made here."""

import asyncio
import time
from types import SimpleNamespace

import msgspec

from worker.ingest.clocks import stamp
from worker.ingest.decode import Decoder, split
from worker.ingest.writer import ShardWriter, chunks
from worker.schema.batch import Partition
from worker.serving.snapshot import Snapshot
from worker.store.store import Store


def decode(settings, *records):
    """Each record is `(topic's role, seconds, bytes or anything to write as JSON)`."""
    by_partition = {}
    for offset, (topic, at, value) in enumerate(records):
        value = value if value is None or isinstance(value, bytes) else msgspec.json.encode(value)
        record = SimpleNamespace(offset=offset, timestamp=round(at * 1000), value=value)
        by_partition.setdefault(Partition(settings.topic(topic), 0, "id"), []).append(record)
    return Decoder(settings).decode(split(by_partition))


class Direct:
    def __init__(self, settings):
        self.store = Store(settings)
        self.shard = self.store.catalogs[0].shard
        self.refused = []

    def count(self, *records, clock=0):
        batch = decode(self.store.settings, *records)
        stamp(batch, [clock] * len(batch.partitions), time.time())
        for rows in chunks(batch):
            for catalog in self.store.catalogs:
                ShardWriter(catalog, batch).ingest(rows, [], lambda _, new: self.refused.extend(new.values()))

    def experiment(self, name):
        snapshot = Snapshot(self.store, only=name)
        asyncio.run(snapshot.load())
        return snapshot.part_of(name).experiment(name)

    def cells(self, name):
        """In the form of `model.expected`."""
        tally = self.experiment(name).tally
        return {
            (name, tally.arms.listed[arm], tally.segments.listed[segment], "holdout" * group): (shown, reward)
            for (arm, segment, group), (shown, reward, _) in zip(tally.cells, tally.totals, strict=True)
            if shown or reward
        }

    def counter(self, name):
        return int(self.shard.read("counters").get(name, 0))
