"""Upkeep of the join table."""

from worker.schema.batch import Partition
from worker.store.catalog import Catalog

_SPARE_ENTRIES = 50_000  # about a megabyte


def sweep(catalog: Catalog, partitions: list[Partition]) -> bool:
    """One step of a few milliseconds, given every partition of the event topics. True if more is to do."""
    shard, window = catalog.shard, catalog.in_force.attribution_window
    arguments = {
        "partitions": [partition.key for partition in partitions],
        "topic_ids": [partition.topic_id for partition in partitions],
        "topics": " ".join({f"{partition.topic}:{partition.topic_id}" for partition in partitions}),
        "window": window,
        # A record reaches Kafka a little after its timestamp.
        "grace": window / 20 + 2,
        "spare_entries": shard.share(_SPARE_ENTRIES),
    }
    return bool(shard.run("sweep", arguments) == [b"more"])
