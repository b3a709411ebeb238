"""Clicks that come late, and the worker's correction for them."""

import math

import numpy as np
from numpy.random import Generator

from worker.bandit.delay import BINS, ENDS, TIME_SCALES, Delay, recency_at
from worker.bandit.evidence import Floats, Ints
from worker.bandit.history import OLDEST

# A round lasts as long as makes the mean delay five minutes. Buckets then span half a minute or a batch.
_MEAN_SECONDS = 300.0
_BUCKETS_A_DELAY = 10
_WINDOW = 8  # mean delays; the 0.03% of clicks that take longer are lost, as past the attribution window


class LateClicks:
    """Delays each click exponentially, by `delay` rounds on average. Every run learns that for itself."""

    def __init__(self, shape: tuple[int, ...], delay: float, batch: int, rng: Generator) -> None:
        self._rng, self._round_seconds = rng, _MEAN_SECONDS / delay
        self._bucket_rounds = batch * math.ceil(delay / _BUCKETS_A_DELAY / batch)
        buckets = math.ceil(_WINDOW * delay / self._bucket_rounds) + 1
        self._shown = np.zeros((buckets, *shape))
        self._coming = np.zeros((buckets, *shape), dtype=np.intp)
        self._ages = np.zeros(buckets)  # of each bucket's impressions, on average
        self._histograms = np.zeros((shape[0], BINS))
        self._weights = np.zeros((shape[0], len(TIME_SCALES)))
        self._rounds = self._learnt_at = 0
        self.impressions, self.clicks = np.zeros(shape), np.zeros(shape)

    def add(self, shown: Floats, clicks: Floats, rounds: int) -> None:
        """Takes a batch's impressions and the clicks that they will get, and lets its time pass."""
        number, filled = divmod(self._rounds, self._bucket_rounds)
        newest, seconds = number % len(self._ages), rounds * self._round_seconds
        if not filled:
            self._shown[newest] = self._coming[newest] = 0
        self._deliver(self._coming, self._ages, seconds)
        fresh = clicks.astype(np.intp)[None]
        self._deliver(fresh, np.zeros(1), seconds / 2)
        self._coming[newest] += fresh[0]
        self._shown[newest] += shown
        self._ages += seconds
        self._ages[newest] = (filled * self._ages[newest] + rounds * seconds / 2) / (filled + rounds)
        self.impressions += shown
        self._rounds += rounds
        if self._rounds >= 1.03 * self._learnt_at:
            self._learn()

    def effective_impressions(self) -> Floats:
        """Each impression counted by the chance that its click would have come by now."""
        awaited: Floats = np.einsum("brk,br->rk", self._shown, recency_at(self._ages) @ self._weights.T)
        return self.impressions - np.clip(awaited, 0.0, self.impressions)

    def _deliver(self, coming: Ints, ages: Floats, seconds: float) -> None:
        chance, cells = -math.expm1(-seconds / _MEAN_SECONDS), np.flatnonzero(coming)
        clicks = self._rng.binomial(coming.flat[cells], chance)
        cells, clicks = cells[clicks > 0], clicks[clicks > 0]
        bucket, run, arm = np.unravel_index(cells, coming.shape)
        coming[bucket, run, arm] -= clicks
        np.add.at(self.clicks, (run, arm), clicks)
        delays = ages[bucket] - _MEAN_SECONDS * np.log1p(-chance * self._rng.random(len(cells)))
        np.add.at(self._histograms, (run, ENDS.searchsorted(delays, side="right")), clicks)

    def _learn(self) -> None:
        self._learnt_at = self._rounds
        for run, recent in enumerate(self._shown.sum(-1).T):
            if self._histograms[run, 1:].any():
                # The impressions that have left the buckets are past all delays.
                older = (self._rounds - recent.sum()) * recency_at(np.array(OLDEST))
                recency = recent @ recency_at(self._ages) + older
                self._weights[run] = Delay.learn(self._histograms[run], recency).awaited()
