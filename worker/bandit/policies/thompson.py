from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from worker.bandit.evidence import Bools, Evidence, Floats, Ints
from worker.bandit.policies.base import SECOND_CHANCE, RandomPolicy

_GRID = np.linspace(0, 1, 28)
_REACH = 4.0  # standard deviations on either side of an arm that the grid covers


@dataclass(frozen=True)
class Thompson(RandomPolicy):
    """Each arm as often as a draw from its `Beta(1 + s, 1 + n - s)` is the largest. Thompson (1933).

    Overdue pulls count as misses: at a click rate of 2%, an arm that is never shown would otherwise win
    98% of all draws for ever.
    """

    name = "thompson"

    def chances(self, evidence: Evidence, allowed: Bools) -> Floats:
        hits, overdue = evidence.impressions * evidence.mean, evidence.overdue
        chances = chance_of_largest(1 + hits, 1 + evidence.impressions - hits + overdue, allowed)
        if overdue.any():
            spared = (allowed & (overdue > 0)) * (SECOND_CHANCE / allowed.sum(-1, keepdims=True))
            chances = chances * (1 - spared.sum(-1, keepdims=True)) + spared
        return chances

    def draw(self, evidence: Evidence, rng: np.random.Generator) -> Ints:
        if np.count_nonzero(evidence.pending):
            return super().draw(evidence, rng)
        hits = evidence.impressions * evidence.mean
        arms: Ints = rng.beta(1.0 + hits, 1.0 + evidence.impressions - hits).argmax(-1)
        return arms


def chance_of_largest(a: Floats, b: Floats, allowed: Bools) -> Floats:
    """The chance that each allowed `Beta(a, b)` gives the largest draw, to about 0.01.

    Integrated and not sampled, so that a propensity is smooth, never 0 and costs a few microseconds.
    """
    # A grid of log odds over where the largest draw can fall. Any narrow arm that matters is at its low
    # end, so the steps start at that arm's width and grow.
    centre, reach = np.log(a / b), _REACH * np.sqrt(1 / a + 1 / b)
    lows = np.where(allowed, centre - reach, -np.inf)
    low = lows.max(-1, keepdims=True)
    high = np.where(allowed, centre + reach, -np.inf).max(-1, keepdims=True)
    unit = np.where(lows == low, reach, 0.0).max(-1, keepdims=True)
    grid = unit * np.expm1(np.multiply.outer(_GRID, np.log1p((high - low) / unit)))  # from `low`

    # Each distribution function on it: Paulson's (1942) cube-root normal form, then Page's (1977) logistic.
    va, vb = _single(1 / (9 * a)), _single(1 / (9 * b))
    root = _single(np.exp(grid / 3)) * _single(np.exp((low - centre) / 3))
    z = (((1 - vb) * root - (1 - va)) / np.sqrt(vb * root * root + va)).clip(-8, 8)
    rise = np.log1p(np.exp(z * (-1.5976 - 0.070566 * z * z))) * _single(allowed)  # -ln F

    # The chance that the largest falls in each step goes to the arms by how far their ln F rises there.
    rise[:-1] = np.abs(rise[:-1] - rise[1:])
    rises = np.einsum("...k->...", rise)[..., None]
    above = rises[::-1].cumsum(0)[::-1] - rises
    step = np.exp(-above) * -np.expm1(-rises) / (rises + 1e-30)
    chances: Floats = np.einsum("g...,g...->...", rise, step) + 1e-30 * allowed
    chances /= chances.sum(-1, keepdims=True)
    return chances


def _single(values: Floats | Bools) -> NDArray[np.float32]:
    return values.astype(np.float32)  # ample for the work on the grid, and twice as quick
