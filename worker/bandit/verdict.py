"""Which arm is best: each arm's chance, and a winner once that is safe to say however often one looks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from worker.bandit.intervals import Floats, Moments, Range, moments

FALSE_WINNER_RATE = 0.05
# The test is keenest on differences of about this many standard deviations of one reward.
_EFFECT = 0.1
_GRID = np.linspace(0, 1, 96)


class Verdict(NamedTuple):
    chances: Floats
    """Each arm's chance of having the highest mean. They add up to 1."""
    winner: int | None
    """The index of the arm shown to beat every other; None while any arm is still in the running."""


def judge(impressions: ArrayLike, sums: ArrayLike, squares: ArrayLike, reward_range: Range) -> Verdict:
    arms = moments(impressions, sums, squares, reward_range)
    if len(arms.mean) < 2:
        return Verdict(np.ones_like(arms.mean), None)
    return Verdict(_chances(arms), find_winner(arms))


def find_winner(arms: Moments) -> int | None:
    """A mixture sequential probability ratio test of the leader against each other arm.

    The difference of two means moves as Brownian motion in the time `n m / (n + m)`, also when sampling
    adapts (Robbins and Siegmund, 1974). So with equal means the mixture's ratio ever reaches `1 / a` with
    chance at most `a`. A false winner must beat the true best arm, and each other arm gets one try at that.
    """
    count, mean = arms.impressions, arms.mean
    if len(count) < 2 or count.min() <= 0:
        return None
    leader = int(mean.argmax())
    both = count + count[leader]
    pooled = (count * mean + count[leader] * mean[leader]) / both
    # This is z² / 2 for large counts, and unlike z it is not fooled by a few lucky clicks.
    evidence = count * _divergence(mean, pooled) + count[leader] * _divergence(mean[leader], pooled)
    evidence /= np.maximum(arms.dispersion, arms.dispersion[leader])
    information = _EFFECT**2 * count * count[leader] / both
    log_ratio = evidence * information / (1 + information) - np.log1p(information) / 2
    beaten = log_ratio >= np.log((len(count) - 1) / FALSE_WINNER_RATE)
    beaten[leader] = True
    return leader if beaten.all() else None


def _divergence(p: Floats, q: Floats) -> Floats:
    p, q = np.clip(p, 1e-15, 1 - 1e-15), np.clip(q, 1e-15, 1 - 1e-15)
    return np.asarray(p * np.log(p / q) + (1 - p) * (np.log1p(-p) - np.log1p(-q)))


def _chances(arms: Moments) -> Floats:
    """Integrates over the highest mean, so that equal arms get equal chances and nothing is random."""
    count = arms.impressions / arms.dispersion
    # A prior worth one click at the overall rate: else a new arm would be the favourite at any low rate.
    overall = (count @ arms.mean + 1) / (count.sum() + 2)
    prior = 1 / min(overall, 1 - overall)
    # On the arcsine scale a rate's posterior is close to normal.
    centre = np.arcsin(np.sqrt((count * arms.mean + prior * overall) / (count + prior)))
    error = 0.5 / np.sqrt(count + prior)

    floor = (centre - 5 * error).max()
    reach = centre + 5 * error - floor
    running = reach > 0
    centre, error = centre[running, None], error[running, None]
    # No arm is more than 5 of its errors above the floor, so growing steps suit narrow and wide arms alike.
    step = error.min()
    z = (floor + step * np.expm1(_GRID * np.log1p(reach.max() / step)) - centre) / error
    log_below = -np.log1p(np.exp(-z * (1.5976 + 0.070566 * z * z)))  # The normal CDF, within 0.0002.
    all_below = log_below.sum(axis=0)
    # The chance that the highest mean lies in a step is shared out by each arm's part in that step's rise.
    per_rise = np.diff(np.exp(all_below)) / np.maximum(np.diff(all_below), 1e-300)
    chances = np.zeros_like(count)
    chances[running] = (np.diff(log_below) * per_rise).sum(axis=1)
    chances /= chances.sum()
    return chances
