"""Bounds on each candidate's share of the selections. Bounds that cannot be met give an even split."""

import numpy as np

from worker.bandit.evidence import Bools, Floats, Ints


def _feasible(least: float, most: float, allowed: Bools) -> tuple[Floats, Floats, Floats]:
    """The bounds that hold for each row, and the share that is left once every arm has the least."""
    even = 1 / allowed.sum(-1, keepdims=True)
    low, high = np.minimum(least, even), np.maximum(most, even)
    return low, high, np.maximum(1 - low / even, 0.0)


def bound_chances(chances: Floats, least: float, most: float, allowed: Bools) -> Floats:
    """`chances` moved inside the bounds. What is cut off goes to the other arms in proportion."""
    low, high, spare = _feasible(least, most, allowed)
    weights, capped = chances + 1e-100 * allowed, np.zeros(chances.shape, dtype=bool)
    while (over := chances > high + 1e-12).any():
        capped |= over
        free = weights * ~capped
        left = 1 - high * capped.sum(-1, keepdims=True)
        chances = np.where(capped, high, free * (left / (free.sum(-1, keepdims=True) + 1e-300)))
    excess = np.maximum(chances - low, 0.0)
    bounded: Floats = low * allowed + excess * (spare / (excess.sum(-1, keepdims=True) + 1e-300))
    return bounded


def chances_by_rank(least: float, most: float, allowed: Bools) -> Floats:
    """The chance of the best candidate, the second best and so on: each takes all that it may."""
    low, high, spare = _feasible(least, most, allowed)
    rank: Ints = np.arange(allowed.shape[-1])
    chances = low + np.clip(spare - rank * (high - low), 0.0, high - low)
    return np.where(rank < allowed.sum(-1, keepdims=True), chances, 0.0)
