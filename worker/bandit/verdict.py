"""Which arm is best: each arm's chance, and a winner once that is safe to say however often one looks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from worker.bandit.evidence import TINY, Bools, Floats, RewardRange
from worker.bandit.intervals import Moments, moments
from worker.bandit.policies.thompson import chance_of_largest

FALSE_WINNER_RATE = 0.05
# The spread of the differences that the test mixes over, in standard deviations of one reward. It is wide
# because a bandit leaves its losers few impressions.
_EFFECT = 0.3


class Verdict(NamedTuple):
    chances: Floats
    """Each arm's chance of having the highest mean. They add up to 1."""
    winner: int | None
    """The index of the arm shown to beat every other; None while any arm is still in the running."""


def judge(impressions: ArrayLike, sums: ArrayLike, squares: ArrayLike, reward_range: RewardRange) -> Verdict:
    arms = moments(impressions, sums, squares, reward_range)
    return Verdict(_chances(arms) if len(arms.mean) > 1 else np.ones_like(arms.mean), winner_of(arms))


def winner_of(arms: Moments) -> int | None:
    if len(arms.mean) < 2:
        return None
    won = has_won(arms)
    return int(won.argmax()) if won.any() else None


def has_won(arms: Moments) -> Bools:
    """A mixture sequential probability ratio test of the leader against each other arm, on the last axis.

    The difference of two means moves as Brownian motion in the time `n m / (n + m)`, also when sampling
    adapts (Robbins and Siegmund, 1974). So with equal means the mixture's ratio ever reaches `1 / a` with
    chance at most `a`. A false winner must beat the true best arm, and each other arm gets one try at that.
    """
    count, mean, _, dispersion = arms
    leader = mean.argmax(-1, keepdims=True)
    top_count, top_mean, _, top_dispersion = (np.take_along_axis(values, leader, -1) for values in arms)
    both = np.maximum(count + top_count, TINY)
    pooled = (count * mean + top_count * top_mean) / both
    # This is z² / 2 for large counts, and unlike z it is not fooled by a few lucky clicks.
    surprise = count * _divergence(mean, pooled) + top_count * _divergence(top_mean, pooled)
    surprise /= np.maximum(dispersion, top_dispersion)
    information = _EFFECT**2 * count * top_count / both
    log_ratio = surprise * information / (1 + information) - np.log1p(information) / 2
    others = mean.shape[-1] - 1
    beaten = log_ratio >= np.log(others / FALSE_WINNER_RATE)
    won: Bools = (np.arange(others + 1) == leader) & (beaten.sum(-1, keepdims=True) == others)
    return won


def _divergence(p: Floats, q: Floats) -> Floats:
    p, q = np.clip(p, 1e-15, 1 - 1e-15), np.clip(q, 1e-15, 1 - 1e-15)
    return np.asarray(p * np.log(p / q) + (1 - p) * (np.log1p(-p) - np.log1p(-q)))


def _chances(arms: Moments) -> Floats:
    count = arms.impressions / arms.dispersion
    # A prior worth one click at the overall rate: else a new arm would be the favourite at any low rate.
    overall = (count @ arms.mean + 1) / (count.sum() + 2)
    prior = 1 / min(overall, 1 - overall)
    hits, misses = count * arms.mean + prior * overall, count * (1 - arms.mean) + prior * (1 - overall)
    return chance_of_largest(hits, misses, np.ones(len(count), dtype=bool))
