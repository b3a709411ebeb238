"""Event time: how far each partition has got, and which must wait for the others.

A partition's clock never decides whether two events join. It decides only when join state may be freed,
so a clock that is late costs memory, and one that is early could cost a reward.
"""

import numpy as np

from worker.kafka import STALL_SECONDS
from worker.schema.batch import Batch, Partition, Position, position_of
from worker.schema.timestamps import UNDATED

_SAMPLE = 16  # timestamps needed to move a clock, so that a few wrong ones cannot
_BACKLOG = 1000  # unread records that make a partition worth holding back
_PATIENCE = 5.0  # seconds to wait for a slowest partition that does not move


class Clocks:
    def __init__(self) -> None:
        self._samples: dict[Partition, list[int]] = {}
        self._ends: dict[Partition, tuple[int, int]] = {}

    def saw_ends(self, ends: dict[Partition, int], asked_at: float) -> None:
        """Once a partition is read up to such an end, all that was written before that time has been read."""
        self._ends = {partition: (end, int(asked_at)) for partition, end in ends.items()} | self._ends

    def advance(self, partition: Partition, clock: int, offset: int, times: list[int], now: float) -> int:
        """The clock after records with these timestamps, which end at `offset`."""
        sample = self._samples.setdefault(partition, [])
        sample += [time for time in times if time != UNDATED]
        if len(sample) >= _SAMPLE:
            quartile = sorted(sample)[len(sample) // 4] // 1000
            clock = max(clock, quartile) if quartile <= now else clock
            sample.clear()
        if partition in self._ends and offset >= self._ends[partition][0]:
            clock = max(clock, self._ends.pop(partition)[1])
        return clock


def stamp(batch: Batch, clocks: list[int], now: float) -> None:
    """An event that is undated, old for its partition or from the future lives a window from its arrival."""
    times = batch.events["time"]
    own = np.where(times == UNDATED, int(now), np.minimum(times // 1000, int(now)))
    batch.events["stamp"] = np.maximum(own, np.array(clocks, np.int64)[batch.events["partition"]])


class Pace:
    """Watches all partitions, this consumer's and the others', through their positions in Redis."""

    def __init__(self, now: float) -> None:
        self._watermark, self._moved_at = 0, now
        self._progress: dict[Partition, tuple[int, float]] = {}
        self.has_backlog = False

    def excuse(self, partition: Partition) -> None:
        del self._progress[partition]

    def look(
        self, positions: dict[str, Position], ends: dict[Partition, int], window: float, now: float
    ) -> tuple[set[Partition], dict[Partition, int]]:
        """The partitions too far ahead in time, and the offsets of those that have long stood still."""
        slack = max(window / 8, 5.0)
        at = {each: position_of(each, positions) or Position(each.topic_id, 0) for each in ends}
        if (watermark := min(position.clock for position in at.values())) != self._watermark:
            self._watermark, self._moved_at = watermark, now
        # A few records may be a backlog too, if they are old: each may hold thousands of events.
        allowed = {each: _BACKLOG if at[each].clock > now - slack else 0 for each in ends}
        behind = [each for each in ends if ends[each] - at[each].offset > allowed[each]]
        self.has_backlog = bool(behind)
        is_moving = now - self._moved_at < _PATIENCE
        ahead = {each for each in behind if is_moving and at[each].clock > watermark + slack}
        for each, position in at.items():
            is_idle = each in ahead or position.offset >= ends[each]
            if is_idle or position.place != self._progress.get(each, (-1, 0))[0]:
                self._progress[each] = (position.place, now)
        return ahead, {
            each: at[each].offset for each in ends if now - self._progress[each][1] > STALL_SECONDS
        }
