"""Ad traffic, and the counts that it must end in.

Decision ids are random UUIDs, and arms are equally likely. 5% of decisions are rewarded, after an
exponential delay with a mean of 1/120 of the window. 2% of impressions are reported twice. Of the rewards,
10% come before their impression, 10% are also reported with a smaller value, 5% more are orphans, and (with
one event a record) by default 1% bear a timestamp outside the window. Single events are keyed by their
decision id.
"""

import heapq
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

Record = tuple[int, str, bytes | None, bytes, int]  # when it is written, topic, key, value, timestamp
Counts = Counter[tuple[str, str, str]]  # by "impressions" or "rewards", experiment and arm

# Of an experiment, a decision id, an arm, a segment and a reward; `%.0s` leaves one out.
_STYLES = {
    "joined": (
        '{"experiment":"%s","decision_id":"%s","arm":"%s"%s%.0s}',
        '{"experiment":"%s","decision_id":"%s"%.0s%.0s,"reward":%s}',
    ),
    "plain": (
        '{"experiment":"%s"%.0s,"arm":"%s"%s%.0s}',
        '{"experiment":"%s"%.0s,"arm":"%s"%s,"reward":%s}',
    ),
    "mapped": (
        '{"placement":{"name":"%s"},"request":{"id":"%s"},"ad":{"creative":"%s"}%s%.0s}',
        '{"placement":{"name":"%s"},"request":{"id":"%s"}%.0s%.0s,"click":{"value":%s}}',
    ),
}
MAPPING = """
impressions = { experiment = "placement.name", decision_id = "request.id", arm = "ad.creative" }
rewards = { experiment = "placement.name", decision_id = "request.id", reward = "click.value" }
"""


def names(kind: str, count: int) -> list[str]:
    return [f"{kind}-{number}" for number in range(count)]


@dataclass
class Traffic:
    decisions: int
    seed: int = 0
    arms: int = 30
    experiments: int = 1
    segments: int = 0
    rewarded: float = 0.05
    mistimed: float = 0.01  # the share of rewards with a timestamp outside the window
    array: int = 1
    style: str = "joined"
    window: float = 3600
    span: float = 120  # seconds that the events cover
    is_live: bool = False  # the span starts when the records are asked for, rather than ends then

    def __post_init__(self) -> None:
        rng, size = np.random.default_rng(self.seed), self.decisions

        def some(of: np.ndarray, share: float) -> np.ndarray:
            return of[rng.random(len(of)) < share]

        def either(share: float, one: object, other: object) -> np.ndarray:
            return np.where(rng.random(len(clicked)) < share, one, other)

        shown = np.arange(size)
        repeats, clicked = some(shown, 0.02), some(shown, self.rewarded)
        orphans = size + np.arange(len(clicked) // 20)
        total = size + len(orphans)
        self._ids = rng.bytes(16 * total)
        self._cells = rng.integers((self.experiments, self.arms, self.segments or 1), size=(total, 3))
        at = rng.uniform(0, self.span, total)
        delays = rng.exponential(self.window / 120, len(clicked)).clip(0, self.window / 2)
        clicked_at = at[clicked] + either(0.1, -rng.random(len(clicked)), delays)
        skew = either(self.mistimed * (self.array == 1), -2 * self.window, 0)
        twice = some(np.arange(len(clicked)), 0.1)
        # In groups of: decisions, when they are written, their value, the error of their timestamp.
        self._topics = {
            "impressions": self._in_order((shown, at[shown], 0, 0), (repeats, at[repeats] + 1, 0, 0)),
            "rewards": self._in_order(
                (clicked, clicked_at, 1, skew),
                (clicked[twice], clicked_at[twice] + rng.uniform(-1, 1, len(twice)), 0.5, skew[twice]),
                (orphans, at[orphans], 1, 0),
            ),
        }
        self.events = sum(map(len, self._topics.values()))
        counted = {"impressions": (shown, None), "rewards": (clicked[skew == 0], None)}
        if self.style == "plain":
            both = self._topics
            counted = {
                "impressions": (both["impressions"][:, 0].astype(int), None),
                "rewards": (both["rewards"][:, 0].astype(int), both["rewards"][:, 2]),
            }
        self.counts: Counts = Counter()
        for kind, (rows, weights) in counted.items():
            sums = np.bincount(self._cells[rows, 0] * self.arms + self._cells[rows, 1], weights)
            for cell in np.flatnonzero(sums).tolist():
                self.counts[kind, f"slot-{cell // self.arms}", f"ad-{cell % self.arms}"] = float(sums[cell])

    def _in_order(self, *groups: tuple) -> np.ndarray:
        rows = np.concatenate([np.column_stack(np.broadcast_arrays(*group)) for group in groups])
        rows[:, 1] = rows[:, 1].clip(0, self.span)
        return rows[np.argsort(rows[:, 1], kind="stable")]

    def records(self) -> Iterator[Record]:
        start = time.time() - (0 if self.is_live else self.span)
        styles = zip(self._topics, _STYLES[self.style], strict=True)
        return heapq.merge(*(self._records(topic, style, start) for topic, style in styles))

    def _records(self, topic: str, style: str, start: float) -> Iterator[Record]:
        experiments, arms, rows = names("slot", self.experiments), names("ad", self.arms), self._topics[topic]
        segments = [f',"segment":"{name}"' for name in names("region", self.segments)] or [""]
        for first in range(0, len(rows), 10_000):
            decisions, at, values, skew = rows[first : first + 10_000].T
            decisions, keys, events = decisions.astype(int), [], []
            columns = decisions.tolist(), self._cells[decisions].tolist(), values.tolist()
            for decision, (experiment, arm, segment), value in zip(*columns, strict=True):
                h = self._ids[16 * decision : 16 * decision + 16].hex()
                keys.append(key := f"{h[:8]}-{h[8:12]}-4{h[13:16]}-a{h[17:20]}-{h[20:]}")
                events.append(style % (experiments[experiment], key, arms[arm], segments[segment], value))
            written, stamps = (((start + each) * 1000).astype(int).tolist() for each in (at, at + skew))
            for i in range(0, len(events), self.array):
                if self.array == 1:
                    yield written[i], topic, keys[i].encode(), events[i].encode(), stamps[i]
                else:
                    last = min(i + self.array, len(events)) - 1
                    value = f"[{','.join(events[i : last + 1])}]".encode()
                    yield written[last], topic, None, value, stamps[last]
