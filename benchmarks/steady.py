"""The CPU that programs spend on an event in their steady state, with expiry running.

The programs take turns. In its turn, each drains a backlog of 100,000 fresh decisions (see `traffic`) from 4
partitions a topic. The attribution window is only a few rounds long and hardly any lateness is allowed, so
once the first window has passed, as many decisions expire as arrive. Five more rounds are then timed.

A program may put work off until after its turn, as Redis does with expiry. So all of its CPU during those
rounds counts, less what waiting for its turn costs. That is measured on an idle twin: the same program, which
runs at the same time and gets no traffic. At the end, the counts must equal the traffic's.
"""

import time
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from benchmarks.figures import Figure
from benchmarks.rig import CORES, Bench, Rig, other_cores, pinned
from benchmarks.traffic import Traffic

RATE = "events/CPU s"


@dataclass
class Side:
    """A program, and what is measured of it. `shape` has arguments of `Traffic`."""

    rig: Rig
    idle_twin: Rig
    shape: dict
    cost: float = 0  # in microseconds an event, Redis included
    redis_cost: float = 0
    expired: float | None = None  # decisions freed for each that came, if the program tells what it holds

    @property
    def rate(self) -> float:
        return 1e6 / self.cost

    def usage(self) -> np.ndarray:
        """So far: CPU seconds in all and of Redis, the same of the twin, seconds by the clock, and events."""
        cpu = [each for rig in (self.rig, self.idle_twin) for each in (rig.cpu(), rig.redis_cpu())]
        return np.array([*cpu, time.monotonic(), self.rig.events])

    def set_costs(self, used: np.ndarray) -> None:
        """From the growth of `usage`."""
        own, idle, (seconds, events) = used.reshape(3, 2)
        share_waiting = max(1 - own[0] / seconds, 0)
        self.cost, self.redis_cost = (1e6 * (own - idle * share_waiting) / events).tolist()
        name = f"{self.rig.processes[-1].name} {self.shape or ''}".strip()
        print(f"{name}: {self.cost:.2f} µs an event, or {1e6 * own[0] / events:.2f} with its waiting")


class Comparison(ExitStack):
    """Sides that run on `cores`. The `window`, in seconds, should last for two rounds or more."""

    def __init__(self, bench: Bench, window: int, cores: list[int] = CORES[-1:]) -> None:
        super().__init__()
        self._bench, self._cores, self._window = bench, cores, window // 2 if bench.is_quick else window
        self._sides: list[Side] = []
        self._twins: dict[tuple, Rig] = {}

    def add(self, kind: type[Rig], shape: dict | None = None, **options: object) -> Side:
        """Starts a program. Sides take their turns in the order in which they are added."""
        if (program := (kind, *options.items())) not in self._twins:
            self._twins[program] = self._start(kind, options)
        self._sides.append(side := Side(self._start(kind, options), self._twins[program], shape or {}))
        return side

    def _start(self, kind: type[Rig], options: dict) -> Rig:
        with pinned(self._cores):
            rig = kind(self._bench, attribution_window=f"{self._window}s", allowed_lateness="1s", **options)
            self.enter_context(rig).start_ingest()
        return rig

    def _traffic(self, decisions: int, seed: int, **shape: int) -> Traffic:
        return Traffic(decisions, seed, window=self._window, span=2, mistimed=0, **shape)

    def measure(self, warm_up: int = 1) -> None:
        """Fills in the figures of the sides. At least `warm_up` rounds go before those that are timed."""
        bench, sides, seeds = self._bench, self._sides, iter(range(1, 1000))
        size, rounds = bench.size(100_000), 2 if bench.is_quick else 5

        def play(count: int) -> None:
            for _ in range(count):
                seed = next(seeds)
                for side in sides:
                    side.rig.drain(self._traffic(size, seed, **side.shape))

        with other_cores():
            for twin in self._twins.values():
                twin.drain(self._traffic(1000, 0))  # it too has read from every partition
            # The first backlog takes some seconds to come, and expiry lags the window a little.
            expiring_from = time.monotonic() + 1.1 * self._window + 5
            play(bench.size(warm_up))
            while time.monotonic() < expiring_from:
                play(1)
            held = [side.rig.decisions_held() for side in sides]
            before = [side.usage() for side in sides]
            play(rounds)
            after = [side.usage() for side in sides]
        for side, start, end, held_before in zip(sides, before, after, held, strict=True):
            side.set_costs(end - start)
            if held_before is not None:
                side.expired = 1 - (side.rig.decisions_held() - held_before) / (rounds * size)
        for side in sides:
            side.rig.check_counts()

    def expiry(self) -> Figure:
        """Shows that the state was steady. Decisions expire a round at a time, so a fifth may be missing."""
        least = min(side.expired for side in self._sides if side.expired is not None)
        return Figure("decisions expired for each that came, least of any side", least, "", least=0.7)
