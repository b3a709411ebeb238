"""Where reading stands. Redis's offsets decide; Kafka's committed ones are only for lag tools."""

import math
import time

import numpy as np
import structlog
from msgspec.structs import replace

from worker.schema.batch import EVENT, INDEX_BITS, Partition, Position, position_of
from worker.schema.definitions import Record
from worker.store.catalog import Catalog
from worker.store.counting import Changes, Swap, count

log = structlog.get_logger()
Targets = dict[Partition, Position]


class Offsets:
    """One shard's stored positions, as this process believes them to be. Each write checks the belief."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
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
        self._update_purges(targets, rewound)
        changes = Changes(self.swaps(targets), [], {"skipped": 0 if self.catalog.shard.index else skipped})
        while not count(self.catalog, np.zeros(0, EVENT), [], changes, time.time()).done:
            self.catalog.sync()
        self.moved(targets)

    def _update_purges(self, targets: Targets, rewound: set[Partition]) -> None:
        """Purges follow a topic's id, and what is written in place of lost records comes after them all."""

        def updated(record: Record) -> Record:
            before = {key: Position.parse(text) for key, text in record.purged_before.items()}
            for partition, target in targets.items():
                if purged := position_of(partition, before):
                    is_lost = partition in rewound and purged.place > target.place
                    before[partition.key] = target if is_lost else purged._replace(topic_id=target.topic_id)
            return replace(record, purged_before={key: str(position) for key, position in before.items()})

        for name, record in self.catalog.records.items():
            if record.purged_before and updated(record) != record:
                self.catalog.edit(name, updated)

    def ahead_of(self, targets: Targets) -> Targets:
        """The targets, except where this shard is further: a crash may have come between two shards."""
        stored = {partition: self.positions[partition.key] for partition in targets}
        return {
            partition: old._replace(place=max(old.place, new.place), clock=max(old.clock, new.clock))
            for (partition, old), new in zip(stored.items(), targets.values(), strict=True)
        }

    def swaps(self, targets: Targets) -> list[Swap]:
        return [(each.key, str(self.positions.get(each.key, "")), str(new)) for each, new in targets.items()]

    def moved(self, targets: Targets) -> None:
        self.positions |= {partition.key: target for partition, target in targets.items()}
