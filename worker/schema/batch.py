"""Decoded events in columns: the form in which they go from the decoder to the store."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.schema.requests import Problem

IMPRESSION, REWARD, OTHER_TYPE, BAD = range(4)
REASONS = (
    "empty",
    "too_large",
    "corrupt",
    "invalid_json",
    "invalid_field",
    "missing_field",
    "reward_out_of_range",
    "too_many_arms",
    "too_many_experiments",
    "too_many_cells",
)

# An event's place in its partition is one number: its record's offset, then its index in the record.
INDEX_BITS = 17

EVENT = np.dtype(
    [
        ("place", "i8"),
        ("time", "i8"),  # the record's timestamp, in milliseconds
        ("id", "u8"),  # hash of the decision id
        ("reward", "f8"),
        ("count", "f8"),
        ("partition", "i4"),  # index in Batch.partitions
        ("cell", "i4"),  # index in Batch.cells
        ("stamp", "u4"),  # the second from which its join state lives for a window
        ("kind", "u1"),
        ("joined", "?"),
    ],
    align=True,
)
Events = NDArray[Any]


def split_place(place: int) -> tuple[int, int]:
    return divmod(place, 1 << INDEX_BITS)


class Partition(NamedTuple):
    topic: str
    number: int
    # The cluster's and the topic's ids: offsets mean nothing in a topic that was made anew.
    topic_id: str

    @property
    def key(self) -> str:
        return f"{self.topic}:{self.number}"


class Position(NamedTuple):
    """How far a partition has been counted."""

    topic_id: str
    place: int
    # The Unix second that the partition has reached, or 0 if that is not known yet.
    clock: int = 0
    # How often Kafka has lost the partition's tail. Only then does `place` go back on purpose.
    rewinds: int = 0

    @property
    def offset(self) -> int:
        return self.place >> INDEX_BITS

    def __str__(self) -> str:
        offset, index = split_place(self.place)
        return f"{self.topic_id} {offset} {index} {self.rewinds} {self.clock}"

    @classmethod
    def parse(cls, text: str) -> "Position":
        topic_id, offset, index, rewinds, clock = text.split()
        return cls(topic_id, (int(offset) << INDEX_BITS) + int(index), int(clock), int(rewinds))


def is_same_topic(first_id: str, second_id: str) -> bool:
    """Whether two ids that were seen under one topic name can be of one topic.

    An id is `CLUSTER/TOPIC`. Its second part is `None` where the broker or the protocol version has no topic
    ids. That part appears with an upgrade and goes with a downgrade, while the topic stays the same.
    """
    (cluster, _, topic), (other_cluster, _, other) = first_id.rpartition("/"), second_id.rpartition("/")
    return cluster == other_cluster and (topic == other or "None" in (topic, other))


def position_of(partition: Partition, positions: dict[str, Position]) -> Position | None:
    position = positions.get(partition.key)
    return position if position and is_same_topic(position.topic_id, partition.topic_id) else None


class Cell(NamedTuple):
    """What is counted apart. A joined reward's cell gives only its experiment."""

    experiment: str = ""
    arm: str = ""
    segment: str = ""
    group: str = ""


@dataclass
class Batch:
    """Events in the order read, each partition's together. `values` and `problems` go by row."""

    partitions: list[Partition]
    events: Events
    values: list[Any]
    cells: list[Cell]
    problems: dict[int, Problem]
