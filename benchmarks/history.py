"""What history costs: a store with a long one, beside a store that has only the last hour or minute of it.

One experiment has 20 arms in many segments. Its history comes through the topics as back-dated plain events:
one impression event and one reward event for each cell in each step of time. The counts are checked. Ingest
and selection run as two workers, and the one that selects follows the store from the start.

The two stores then take turns of 3 seconds: two each, or four in `history`. In its turn a store gets 500
joined clicks a second, each for an impression of some time ago, and selections are timed as in `backlog`.
They alternate between that experiment's segments and a small experiment beside it. What Redis sends is
counted over all the turns: it would grow with history if any process read more than the changes. Memory is
the resident size of the selecting worker's largest process. Last, that worker is started again three times,
for the median time of its first selection after `/readyz`.

history: 30 days of hours in 5,000 cells, with a half-life. A busy cell's hour is the difference between the
two stores' memory in Redis, before the clicks.
history-minutes: 100 minutes in 5,000 cells.
history-half-life: 30 days of hours in 1,000 cells, with a half-life.
history-window: a week of hours in 1,000 cells, with a window of two days and clicks that are 30 hours late.
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from benchmarks.figures import Figure
from benchmarks.latency import p99, selection_times, time_one_selection
from benchmarks.rig import Bench, Rig
from benchmarks.selection import prepare
from benchmarks.traffic import names

_MINUTE, _HOUR = 60, 3600
_HOURS_A_MONTH = 720
_ARMS = names("ad", 20)
_AGED, _OTHER = "aged", "other"


@dataclass
class Case:
    name: str
    segments: int
    steps: int
    step: int  # seconds
    click_delay: int = _MINUTE
    window: str = "1h"
    turns: int = 2
    definition: dict = field(default_factory=dict)


class AgedRig(Rig):
    def __init__(self, bench: Bench, case: Case) -> None:
        super().__init__(bench, attribution_window=case.window)
        self.case, self.segments = case, names("region", bench.size(case.segments))
        self.cells = [(arm, segment) for arm in _ARMS for segment in self.segments]
        self._rng = np.random.default_rng(0)

    def fill(self, steps: int) -> None:
        """All is written before the workers start, so that they meet it as a backlog and in its order."""
        now = time.time()
        starts = [f'{{"experiment":"{_AGED}","arm":"{arm}","segment":"{of}",' for arm, of in self.cells]
        with self.writer({"compression.type": "lz4"}) as writer:
            for age in reversed(range(steps)):
                shown = self._rng.integers(200, 2000, len(self.cells))
                counts = {"impressions": shown, "rewards": 1 + self._rng.binomial(shown, 0.03)}
                for topic, numbers in counts.items():
                    reward = '"reward":1,' * (topic == "rewards")
                    pairs = zip(starts, numbers.tolist(), strict=True)
                    events = ",".join([f'{start}{reward}"event_count":{count}}}' for start, count in pairs])
                    at = int(1000 * (now - age * self.case.step))
                    writer.produce(
                        self.topic(topic), f"[{events}]", partition=age % self.partitions, timestamp=at
                    )
                    for arm, total in zip(
                        _ARMS, numbers.reshape(len(_ARMS), -1).sum(1).tolist(), strict=True
                    ):
                        self.expected[topic, _AGED, arm] += total
                writer.flush()
        self.events += 2 * steps * len(self.cells)
        self.selecting = self.start(roles="select")
        self.selecting.declare(_AGED, _ARMS, **self.case.definition)
        self.start_ingest()
        prepare(self, self.selecting, [_OTHER])
        self.check_counts()

    def _send_late_clicks(self) -> None:
        for _ in range(30):
            due, impressions, rewards = time.time() + 0.1, [], []
            for cell in self._rng.integers(len(self.cells), size=50):
                arm, segment = self.cells[cell]
                decision = {"experiment": _AGED, "decision_id": uuid.uuid4().hex}
                impressions.append(decision | {"arm": arm, "segment": segment})
                rewards.append(decision | {"reward": 1})
                self.expected.update([("impressions", _AGED, arm), ("rewards", _AGED, arm)])
            self.send("impressions", impressions, at=time.time() - self.case.click_delay)
            self.send("rewards", rewards)
            self.events += len(impressions) + len(rewards)
            time.sleep(max(due - time.time(), 0))

    def take_turn(self) -> list[float]:
        """The times of selections, of which the first and every second one are from the small experiment."""
        pairs = [({"experiment": _OTHER}, {"experiment": _AGED, "segment": each}) for each in self.segments]
        times = selection_times(
            self.selecting, self._send_late_clicks, [each for two in pairs for each in two]
        )
        self.wait()
        return times[: len(times) // 2 * 2]

    def serving_memory(self) -> float:
        return max(self.resident_sizes(self.selecting)) / 2**20

    def first_selection(self) -> float:
        self.selecting.kill()
        self.selecting.start()
        return time_one_selection(self.selecting.wait_ready(), {"experiment": _AGED})


def _compare(bench: Bench, case: Case) -> Iterator[Figure]:
    def beside_new(name: str, unit: str, values: list[float], most: float) -> Figure:
        return Figure(f"{name}, {case.name}", values[0], unit, "a new store", values[1], most=most)

    with ExitStack() as stack:
        old, new = rigs = [stack.enter_context(AgedRig(bench, case)) for _ in range(2)]
        old.fill(steps := bench.size(case.steps))
        new.fill(1)
        if case.steps == _HOURS_A_MONTH:
            each = (old.memory_at_rest()[-1] - new.memory_at_rest()[-1]) / ((steps - 1) * len(old.cells))
            yield Figure(f"Redis memory, a busy cell's hour, {case.name}", each, "bytes", most=32)

        for rig in rigs:  # a segment's first selection may cost more than later ones
            rig.selecting.call(
                "POST", "/v1/select", [{"experiment": _AGED, "segment": s} for s in rig.segments]
            )
        times, began, sent = [[], []], time.monotonic(), [rig.bytes_sent() for rig in rigs]
        for _ in range(case.turns):
            for rig, own in zip(rigs, times, strict=True):
                own += rig.take_turn()
        seconds = time.monotonic() - began
        rates = [(rig.bytes_sent() - before) / seconds / 1000 for rig, before in zip(rigs, sent, strict=True)]
        yield beside_new("selection p99", "ms", [p99(own[1::2]) for own in times], 2)
        yield beside_new("selection p99 of another experiment", "ms", [p99(own[::2]) for own in times], 2)
        medians = [1000 * median(own[::2]) for own in times]
        yield beside_new("selection median of another experiment", "ms", medians, 2)
        yield beside_new("read from Redis", "kB/s", rates, 2)
        yield beside_new("serving memory", "MiB", [rig.serving_memory() for rig in rigs], 1.2)

        first = bench.medians(3, old=lambda _: old.first_selection(), new=lambda _: new.first_selection())
        yield beside_new("first selection", "ms", [1000 * first["old"], 1000 * first["new"]], 2)
        yield beside_new("serving memory after a restart", "MiB", [rig.serving_memory() for rig in rigs], 1.2)
        for rig in rigs:
            rig.check_counts()
        yield old.longest_call(case.name)


def month(bench: Bench) -> Iterator[Figure]:
    return _compare(
        bench,
        Case("30 days in 5,000 cells", 250, _HOURS_A_MONTH, _HOUR, turns=4, definition={"half_life": "7d"}),
    )


def minutes(bench: Bench) -> Iterator[Figure]:
    return _compare(bench, Case("100 minutes in 5,000 cells", 250, 100, _MINUTE))


def half_life(bench: Bench) -> Iterator[Figure]:
    return _compare(
        bench, Case("30 days in 1,000 cells", 50, _HOURS_A_MONTH, _HOUR, definition={"half_life": "7d"})
    )


def long_window(bench: Bench) -> Iterator[Figure]:
    return _compare(bench, Case("a window of two days", 50, 168, _HOUR, click_delay=30 * _HOUR, window="2d"))
