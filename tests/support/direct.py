"""Counting without Kafka: the worker's own decoder, writer and scripts, on records made here."""

import asyncio
import time

import msgspec
import numpy as np

from worker.ingest.clocks import stamp
from worker.ingest.decode import Decoder, split
from worker.ingest.records import Records
from worker.ingest.writer import ShardWriter
from worker.schema.batch import Partition
from worker.serving.snapshot import Snapshot
from worker.store.store import Store


def decode(settings, *records):
    """Each record is `(topic's role, seconds, bytes or anything to write as JSON)`."""
    roles = list(dict.fromkeys(role for role, _, _ in records))
    rows = sorted(
        (roles.index(role), offset, round(at * 1000), b"" if value is None else _bytes(value))
        for offset, (role, at, value) in enumerate(records)
    )
    *columns, values = zip(*rows, strict=True)
    ends = {Partition(settings.topic(role), 0, "id"): len(records) for role in roles}
    return Decoder(settings).decode(split(Records(ends, *np.array(columns), list(values))))


def _bytes(value):
    return value if isinstance(value, bytes) else msgspec.json.encode(value)


class Direct:
    def __init__(self, settings):
        self.store = Store(settings)
        self.shard = self.store.catalogs[0].shard
        self.refused = []

    def count(self, *records, clock=0):
        batch = decode(self.store.settings, *records)
        stamp(batch, [clock] * len(batch.partitions), time.time())
        for writer in (ShardWriter(catalog, batch) for catalog in self.store.catalogs):
            for rows in writer.chunks():
                writer.ingest(rows, [], lambda _, new: self.refused.extend(new.values()))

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
