"""Where reading stands. Redis's offsets decide; Kafka's committed ones are only for lag tools."""

import math

import structlog
from msgspec.structs import replace

from worker.ingest.writer import Move, ShardWriter
from worker.schema.batch import INDEX_BITS, Cutoff, Cutoffs, Partition, Position, is_same_topic, position_of
from worker.schema.definitions import Record
from worker.store.catalog import Catalog

log = structlog.get_logger()
Targets = dict[Partition, Position]


class Offsets:
    """One shard's stored positions, as this process believes them to be. Each write checks the belief."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.writer = catalog, ShardWriter(catalog)
        self.positions: dict[str, Position] = {}

    def resume(
        self, starts: dict[Partition, int], beginnings: dict[Partition, int], ends: dict[Partition, int]
    ) -> None:
        """Reads the positions again, and makes each one that Kafka can serve.

        `starts` is for partitions without a position, `ends` for those whose tail Kafka has lost.
        It always writes, so it fails for as long as Redis could not count.
        """
        self.catalog.sync()
        known, self.positions = self.positions, self.catalog.shard.positions()
        targets, rewound, skipped = {}, set(), 0
        for partition, beginning in beginnings.items():
            position = position_of(partition, self.positions)
            if position is None:
                # If Redis has lost the position, it has lost the counts of all that Kafka no longer holds.
                is_lost = position_of(partition, known) and starts[partition] <= beginning
                position = Position(partition.topic_id, 0 if is_lost else starts[partition] << INDEX_BITS)
            if (gap := beginning - position.offset) > 0:
                log.error(
                    "Kafka no longer holds unread records; reading on", partition=partition.key, skipped=gap
                )
                position, skipped = position._replace(place=beginning << INDEX_BITS), skipped + gap
            # If another consumer has moved the position meanwhile, it has seen a later end than this one.
            elif position == known.get(partition.key) and position.offset > ends.get(partition, math.inf):
                log.error("Kafka has lost records that were counted; reading on", partition=partition.key)
                position = position._replace(
                    place=ends[partition] << INDEX_BITS, rewinds=position.rewinds + 1
                )
                rewound.add(partition)
            # A topic that has just got an id is known by it from now on.
            targets[partition] = position._replace(topic_id=partition.topic_id)
        self._update_cutoffs(targets, rewound)
        self.writer.note(self.moves(targets), skipped=0 if self.catalog.shard.index else skipped)
        self.moved(targets)

    def _update_cutoffs(self, targets: Targets, rewound: set[Partition]) -> None:
        """Cutoffs follow a topic's id, and what is written in place of lost records comes after them all."""

        def moved(cutoffs: Cutoffs) -> Cutoffs:
            for partition, target in targets.items():
                if (old := cutoffs.get(partition.topic)) and is_same_topic(old.topic_id, partition.topic_id):
                    is_lost = partition in rewound and old.places.get(partition.number, 0) > target.place
                    places = old.places | {partition.number: target.place} if is_lost else old.places
                    cutoffs = cutoffs | {partition.topic: Cutoff(partition.topic_id, places)}
            return cutoffs

        def updated(record: Record) -> Record:
            forgotten = {
                key: replace(each, before=moved(each.before)) for key, each in record.forgotten.items()
            }
            return replace(record, purged_before=moved(record.purged_before), forgotten=forgotten)

        for name, record in self.catalog.records():
            if (record.purged_before or record.forgotten) and updated(record) != record:
                self.catalog.edit(name, updated)

    def ahead_of(self, targets: Targets) -> Targets:
        """The targets, except where this shard is further: a crash may have come between two shards."""
        stored = {partition: self.positions[partition.key] for partition in targets}
        return {
            partition: old._replace(place=max(old.place, new.place), clock=max(old.clock, new.clock))
            for (partition, old), new in zip(stored.items(), targets.values(), strict=True)
        }

    def moves(self, targets: Targets) -> dict[str, Move]:
        return {each.key: Move(self.positions.get(each.key), new) for each, new in targets.items()}

    def moved(self, targets: Targets) -> None:
        self.positions |= {partition.key: target for partition, target in targets.items()}
