"""Counting without Kafka: the worker's own decoder, writer and store, on records made here."""

import asyncio
import time

import msgspec
import numpy as np

from worker.errors import UnavailableError
from worker.ingest.clocks import stamp
from worker.ingest.decode import Decoder, split
from worker.ingest.records import Records
from worker.ingest.writer import ShardWriter
from worker.schema.batch import Partition
from worker.serving.snapshot import Snapshot
from worker.store import upkeep
from worker.store.catalog import Catalog
from worker.store.follower import Follower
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
        self.catalog, self.shard = self.store.catalogs[0], self.store.catalogs[0].shard
        self.writers = list(map(ShardWriter, self.store.catalogs))
        self.refused = []

    def count(self, *records, clock=0):
        batch = decode(self.store.settings, *records)
        stamp(batch, [clock] * len(batch.partitions), time.time())
        for writer in self.writers:
            for rows in writer.chunks(batch):
                writer.ingest(batch, rows, {}, lambda _, new: self.refused.extend(new.values()))

    def do(self, *chores):
        """By default, those that bring the stored counts and the documented hashes up to date."""
        for catalog in self.store.catalogs:
            for chore in chores or (upkeep.publish, upkeep.fold, upkeep.recount_outdated):
                list(chore(catalog))

    def experiment(self, name):
        snapshot = Snapshot(Store(self.store.settings), only=name)
        asyncio.run(snapshot.load())
        return snapshot.shard_of(name).experiment(name)

    def cells(self, name):
        """In the form of `model.expected`."""
        return {
            cell: sums
            for cell, sums in stored_counts([self.store.catalog_of(name).shard]).items()
            if cell[0] == name
        }

    def by_arm(self, name):
        """The two documented hashes."""
        return [self.store.client.hgetall(key) for key in self.store.catalog_of(name).shard.keys.by_arm(name)]

    def counter(self, name):
        return int(self.shard.read("counters").get(name, 0))


def stored_counts(shards):
    """`{(experiment, arm, segment, group): (impressions, reward_sum)}`, as the model has them."""
    counts = {}
    for shard in shards:
        if not (meta := shard.read("meta")).get("id"):
            raise UnavailableError("there is no store")
        catalog = Catalog(shard, {field: meta[field] for field in ("id", "format", "shards", "spread")})
        totals = Follower(catalog).poll().counts.blocks["sums"][..., :2].reshape(-1, 2)
        for number in np.flatnonzero(totals.any(1)).tolist():
            if (cell := catalog.names[number]) and cell.arm:
                counts[tuple(cell)] = tuple((totals[number] + counts.get(cell, 0)).tolist())
    return counts
