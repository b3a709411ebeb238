"""An experiment as this process knows it: its record, its counts, and the evidence that follows."""

from collections.abc import Callable

import numpy as np

from worker.bandit.choice import Rules
from worker.bandit.delay import Delay
from worker.bandit.evidence import Evidence, Floats, Ints
from worker.bandit.history import effective_counts, learn_delay
from worker.bandit.segments import Pooling, learn_pooling, segment_evidence
from worker.schema.definitions import UNDECLARED, Definition, Record
from worker.serving.tally import Tally
from worker.store.counts import FADED, RECENCY

# What changes only with the passing of time, or with the counts of other segments, is kept this long.
KEEP_SECONDS = 1.0
DEFAULTS = Definition(["any"])


class Experiment:
    def __init__(self, name: str, clock: Callable[[], float], tally: Tally) -> None:
        self.name = name
        self._clock = clock
        # Grows with every change, so that what was worked out from the experiment can be kept till then.
        self.version = 0
        self.renew(UNDECLARED, tally)

    def renew(self, record: Record, tally: Tally) -> None:
        self.record, self.tally = record, tally
        self.definition = record.definition or DEFAULTS
        self.holdout = self.definition.holdout
        self.rules: Rules = self.definition.rules()
        declared = [tally.arms.add(arm) for arm in record.arms]
        # Arms as places in `tally.arms`.
        self.paused = {tally.arms.add(arm) for arm in sorted(record.paused)}
        self.candidate_list = [at for at in declared if at not in self.paused]
        self.candidates: Ints = np.array(self.candidate_list, np.intp)
        # The delay and the pooling are learnt again when they are old, or the totals have moved by 2%.
        self._learnt_at, self._learnt_from = -np.inf, np.zeros(3)
        self._delay: Delay | None = None
        self._pooling: Pooling | None = None
        self.changed()

    @property
    def exists(self) -> bool:
        """It is declared, or something was counted for it."""
        return self.record.definition is not None or len(self.tally.numbers) > 0

    def changed(self) -> None:
        self.version += 1
        self.tally.changed()
        self._effective: tuple[Floats, Floats] | None = None

    def evidence(self, segment: str) -> Evidence:
        """By arm, in the order of `tally.arms`. Without a segment, that of the whole experiment."""
        by_cell, whole = self._effective_counts()
        if not segment:
            return Evidence.of(whole[:, 0], whole[:, 1], whole[:, 2], self.record.reward_range)
        tally = self.tally
        if self._pooling is None:
            self._pooling = self._learn_pooling(by_cell)
        own, strength = (
            tally.by_arm(by_cell, tally.in_segment(segment)),
            self._pooling.strength(tally.segments.get(segment)),
        )
        return segment_evidence(own, whole, strength, self.record.reward_range)

    def _effective_counts(self) -> tuple[Floats, Floats]:
        """By cell and by arm, after the correction for late rewards and forgetting."""
        now, tally = self._clock(), self.tally
        totals = tally.totals.sum(0) if self._effective is None else self._learnt_from
        half_life, sums = self.record.half_life, None
        if (
            abs(now - self._learnt_at) > KEEP_SECONDS
            or (abs(totals - self._learnt_from) > abs(totals) / 50).any()
        ):
            delays = tally.delays
            sums = tally.sums_at(now, half_life) if delays[1:].any() else None
            self._delay = None if sums is None else learn_delay(delays, sums[:, RECENCY])
            self._learnt_at, self._learnt_from, self._pooling, self._effective = now, totals, None, None
        if self._effective is None or len(self._effective[1]) != len(tally.arms):
            by_cell = tally.totals
            if self._delay or half_life < np.inf:
                sums = tally.sums_at(now, half_life) if sums is None else sums
                by_cell = effective_counts(sums[:, FADED], sums[:, RECENCY], self._delay, half_life)
            self._effective = by_cell, tally.by_arm(by_cell)
        return self._effective

    def _learn_pooling(self, by_cell: Floats) -> Pooling:
        arms, segments = self.tally.arm, self.tally.segment
        width = len(self.tally.segments)
        pairs, pair = np.unique(arms * width + segments, return_inverse=True)
        counts = np.column_stack([np.bincount(pair, column, len(pairs)) for column in by_cell.T])
        return learn_pooling(pairs // width, pairs % width, counts.astype(np.float64))
