"""Decoded events in columns: the form in which they go from the decoder to the store."""

from collections.abc import Iterable
from dataclasses import dataclass, field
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


def parse_positions(stored: dict[str, str]) -> dict[str, Position]:
    return {key: Position.parse(text) for key, text in stored.items()}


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


class Cutoff(NamedTuple):
    """How far a topic had been counted when an operator removed something."""

    topic_id: str
    places: dict[int, int]  # by partition


Cutoffs = dict[str, Cutoff]  # by topic


def cutoffs_at(positions: dict[str, Position]) -> Cutoffs:
    cutoffs: Cutoffs = {}
    # The clock puts the partitions of a topic's present life first, should some be left of an earlier one.
    for key, position in sorted(positions.items(), key=lambda each: -each[1].clock):
        topic, _, number = key.rpartition(":")
        if position.place:
            cutoff = cutoffs.setdefault(topic, Cutoff(position.topic_id, {}))
            if is_same_topic(cutoff.topic_id, position.topic_id):
                cutoff.places[int(number)] = position.place
    return cutoffs


def cutoff_of(partition: Partition, cutoffs: Cutoffs) -> int:
    """The first place that comes after the removal."""
    cutoff = cutoffs.get(partition.topic)
    is_same = cutoff is not None and is_same_topic(cutoff.topic_id, partition.topic_id)
    return cutoff.places.get(partition.number, 0) if cutoff and is_same else 0


class Cell(NamedTuple):
    """What is counted apart. A joined reward's cell gives only its experiment."""

    experiment: str = ""
    arm: str = ""
    segment: str = ""
    group: str = ""


class Numbering(dict[str, int]):
    """Gives each name the next number. `listed` is the way back."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.listed: list[str] = []
        for name in names:
            self.add(name)

    def add(self, name: str) -> int:
        if name not in self:
            self[name] = len(self.listed)
            self.listed.append(name)
        return self[name]


class SeenCells(list[Cell]):
    """The cells that events have named. It serves batch after batch and only grows; the first is blank."""

    def __init__(self) -> None:
        super().__init__([Cell()])
        self.experiments = Numbering([""])
        # By cell, as of the last `index_new`: its place in `experiments`, and whether it names an arm.
        self.experiment_of: NDArray[np.intp] = np.zeros(1, np.intp)
        self.has_arm: NDArray[np.bool_] = np.zeros(1, bool)
        self.purged = 0  # how many are of experiments that have been purged since

    def index_new(self) -> None:
        if new := self[len(self.has_arm) :]:
            numbers = [self.experiments.add(cell.experiment) for cell in new]
            self.experiment_of = np.append(self.experiment_of, numbers)
            self.has_arm = np.append(self.has_arm, [bool(cell.arm) for cell in new])


@dataclass
class Batch:
    """Events in the order read, each partition's together. `values` and `problems` go by row."""

    partitions: list[Partition]
    events: Events
    values: list[Any]
    problems: dict[int, Problem]
    cells: SeenCells = field(default_factory=SeenCells)
