"""From an experiment's counts to the evidence that a policy sees."""

from collections.abc import Callable

import numpy as np

from worker.bandit.delay import Delay
from worker.bandit.evidence import Evidence, Floats
from worker.bandit.history import effective_counts, learn_delay
from worker.bandit.segments import Pooling, learn_pooling, segment_evidence
from worker.schema.definitions import Record
from worker.serving.tally import Tally
from worker.store.counts import FADED, RECENCY

# What changes only with the passing of time, or with the counts of other segments, is kept this long.
KEEP_SECONDS = 1.0


class Estimator:
    """It allows for rewards that are still on their way, for the half-life, and for what segments share."""

    def __init__(self, tally: Tally, record: Record, clock: Callable[[], float]) -> None:
        self.tally, self._record, self._clock = tally, record, clock
        # The delay and the pooling are learnt again when they are old, or the totals have moved by 2%.
        self._learnt_at, self._learnt_from = -np.inf, [0.0] * 3
        self._delay: Delay | None = None
        self._pooling: Pooling | None = None
        self._effective: tuple[Floats, Floats] | None = None

    @property
    def ages(self) -> bool:
        """Whether the evidence that it last gave changes with the passing of time alone."""
        return self._delay is not None or self._record.half_life < np.inf

    def counts_changed(self) -> None:
        self.tally.counts_changed()
        self._effective = None

    def evidence(self, segment: str) -> Evidence:
        """By arm, in the order of `tally.arms`. Without a segment, that of the whole experiment."""
        by_cell, whole = self._effective_counts()
        if not segment:
            return Evidence.of(whole[:, 0], whole[:, 1], whole[:, 2], self._record.reward_range)
        tally = self.tally
        if self._pooling is None:
            self._pooling = self._learn_pooling(by_cell)
        own = tally.by_arm(by_cell, tally.in_segment(segment))
        strength = self._pooling.strength(tally.segments.get(segment))
        return segment_evidence(own, whole, strength, self._record.reward_range)

    def _effective_counts(self) -> tuple[Floats, Floats]:
        """By cell and by arm, after the correction for late rewards and forgetting."""
        now, tally, half_life = self._clock(), self.tally, self._record.half_life
        totals = np.einsum("ij->j", tally.totals).tolist() if self._effective is None else self._learnt_from
        has_moved = any(abs(a - b) > abs(a) / 50 for a, b in zip(totals, self._learnt_from, strict=True))
        if has_moved or abs(now - self._learnt_at) > KEEP_SECONDS:
            delays = tally.delays
            self._delay = learn_delay(delays, tally.recency_at(now)) if delays[1:].any() else None
            self._learnt_at, self._learnt_from, self._pooling, self._effective = now, totals, None, None
        if self._effective is None:
            by_cell = tally.totals
            if self.ages:
                sums = tally.sums_at(now, half_life)
                by_cell = effective_counts(sums[:, FADED], sums[:, RECENCY], self._delay, half_life)
            self._effective = by_cell, tally.by_arm(by_cell)
        return self._effective

    def _learn_pooling(self, by_cell: Floats) -> Pooling:
        arms, segments = self.tally.arm, self.tally.segment
        width = len(self.tally.segments)
        pairs, pair = np.unique(arms * width + segments, return_inverse=True)
        counts = np.column_stack([np.bincount(pair, column, len(pairs)) for column in by_cell.T])
        return learn_pooling(pairs // width, pairs % width, counts.astype(np.float64))
