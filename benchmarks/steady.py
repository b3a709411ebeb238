"""The CPU that programs spend on an event in their steady state, with expiry running.

The programs take turns. In its turn, each drains a backlog of 100,000 fresh decisions (see `traffic`) from 4
partitions a topic. The attribution window is only a few rounds long and hardly any lateness is allowed, so
once the first window has passed, as many decisions expire as arrive. Five more rounds are then timed.

A program may put work off until after its turn, as Redis does with expiry. So all of its CPU during those
rounds counts, less what it would have spent idle while it was not working. That idle share of a core is
measured beforehand, when no decision has expired yet. At the end, its counts must equal the traffic's.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from benchmarks.figures import Figure
from benchmarks.rig import Bench, Rig, other_cores
from benchmarks.traffic import Traffic

RATE = "events/CPU s"


@dataclass
class Side:
    """A program, and what is measured of it. `shape` has arguments of `Traffic`."""

    rig: Rig
    shape: dict = field(default_factory=dict)
    cost: float = 0  # in microseconds an event, Redis included
    redis_cost: float = 0
    expired: float | None = None  # decisions freed for each that came, if the program tells what it holds

    @property
    def rate(self) -> float:
        return 1e6 / self.cost

    def take_turn(self, decisions: int, seed: int) -> None:
        window = self.rig.settings.attribution_window
        self.rig.drain(Traffic(decisions, seed, window=window, span=2, mistimed=0, **self.shape))

    def usage(self) -> np.ndarray:
        """So far: CPU seconds in all and of Redis, seconds by the clock, and events."""
        return np.array([self.rig.cpu(), self.rig.redis_cpu(), time.monotonic(), self.rig.events])


def short_window(bench: Bench, seconds: int) -> dict[str, str]:
    """The settings for every side. A window should last for two rounds or more."""
    return {"attribution_window": f"{seconds // 2 if bench.is_quick else seconds}s", "allowed_lateness": "1s"}


def measure(bench: Bench, sides: list[Side], warm_up: int = 1) -> None:
    """Fills in the figures of the sides. At least `warm_up` rounds go before those that are timed."""
    size, rounds, seeds = bench.size(100_000), 2 if bench.is_quick else 5, iter(range(1000))

    def play(count: int, decisions: int = size) -> None:
        for _ in range(count):
            seed = next(seeds)
            for side in sides:
                side.take_turn(decisions, seed)

    with other_cores():
        for side in sides:
            side.take_turn(1000, 1000)  # it has joined its group
        idle = _idle_shares(sides)
        expiring_from = time.monotonic() + 1.1 * sides[0].rig.settings.attribution_window + 3
        play(bench.size(warm_up))
        while time.monotonic() < expiring_from:
            play(1)
        held = [side.rig.decisions_held() for side in sides]
        before = [side.usage() for side in sides]
        play(rounds)
        used = [side.usage() - start for side, start in zip(sides, before, strict=True)]
    for side, (*cpu, seconds, events), idle_share, held_before in zip(sides, used, idle, held, strict=True):
        working = np.array(cpu) - idle_share * (seconds - cpu[0])
        side.cost, side.redis_cost = (1e6 * working / events).tolist()
        if held_before is not None:
            side.expired = 1 - (side.rig.decisions_held() - held_before) / (rounds * size)
        side.rig.check_counts()
        name = f"{side.rig.processes[-1].name} {side.shape or ''}".strip()
        print(f"{name}: {side.cost:.2f} µs an event, and {1e6 * cpu[0] / events:.2f} with its idle time")


def _idle_shares(sides: list[Side]) -> list[np.ndarray]:
    """Of a core: that of each side in all, and that of its Redis."""
    time.sleep(2)  # for work that was put off
    before = [side.usage() for side in sides]
    time.sleep(4)
    used = [side.usage() - start for side, start in zip(sides, before, strict=True)]
    return [each[:2] / each[2] for each in used]


def expiry_kept_up(sides: list[Side]) -> Iterator[Figure]:
    """Shows that the state was steady. Decisions expire a round at a time, so one in five may be missing."""
    least = min(side.expired for side in sides if side.expired is not None)
    yield Figure("decisions expired for each that came, least of any side", least, "", least=0.7)
