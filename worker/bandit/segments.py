"""Segments borrow from one another, as far as they have been seen to agree.

An arm's record in the other segments counts in this one as at most `strength` impressions. Counts are
arrays whose last axis holds impressions, reward sum and sum of squares, in the experiment's own units.
"""

from typing import NamedTuple

import numpy as np

from worker.bandit.evidence import TINY, Evidence, Floats, Ints, RewardRange

_MOST_CLICKS = 400.0  # the worth of the strongest prior: segments may always differ by 1 / sqrt(400) = 5%
_SURE = 3.5  # standard errors by which one cell must differ to set its segment apart


class Pooling(NamedTuple):
    usual: float  # the strength for a segment that has not been seen
    strengths: Floats  # by segment

    def strength(self, segment: int | None) -> float:
        known = segment is not None and 0 <= segment < len(self.strengths)
        return float(self.strengths[segment]) if known else self.usual


def learn_pooling(arm: Ints, segment: Ints, counts: Floats) -> Pooling:
    """From an experiment's cells: each one's arm and segment (both from 0) and its counts, (C, 3).

    Add up a cell's groups first. Events without a segment are a segment like any other. The result changes
    slowly, so it can be kept for a second.
    """
    count, reward, square = counts.T
    impressions, rewards, squares = counts.sum(0)
    segments = int(segment.max(initial=-1)) + 1
    variance = squares / max(impressions, TINY) - (rewards / max(impressions, TINY)) ** 2
    if variance <= TINY * squares / max(impressions, TINY):  # nothing yet that could differ
        return Pooling(np.inf, np.full(segments, np.inf))
    click = squares / max(abs(rewards), np.sqrt(squares))  # the size of a typical reward

    # Each cell against the same arm elsewhere. `gap` is in standard deviations of one reward.
    arm_count, arm_reward, arm_square = (np.bincount(arm, column)[arm] for column in (count, reward, square))
    others = np.maximum(arm_count - count, TINY)
    weight = count * others / (count + others)
    arm_spread = np.maximum(arm_square - arm_reward**2 / np.maximum(arm_count, TINY), 0.0)
    arm_variance = (arm_spread + click**2) / (arm_count + click**2 / variance)
    gap = (reward / np.maximum(count, TINY) - (arm_reward - reward) / others) ** 2 / arm_variance
    telling = weight > 1e-6
    weight, gap, lumps = weight[telling], gap[telling], click**2 / arm_variance[telling]

    # By chance alone gap is 1 / weight, and more where rewards are few. The rest is a real difference.
    noise = np.sqrt((2 * weight**2 + weight * lumps).sum())
    between = ((weight**2 * gap - weight).sum() - noise) / max((weight**2).sum(), TINY)
    usual = max(between, variance / click**2 / _MOST_CLICKS)
    spread = np.full(segments, usual)
    np.maximum.at(spread, segment[telling], gap - _SURE**2 * (weight + lumps) / weight**2)
    return Pooling(1 / usual, 1 / spread)


def segment_evidence(
    own: Floats, whole: Floats, strength: Floats | float, reward_range: RewardRange = (0, 1)
) -> Evidence:
    """From one segment's counts by arm, (K, 3), and the whole experiment's, which include them.

    For a segment never seen, `own` is all zeros. `strength` is `Pooling.strength(segment)`.
    """
    others = whole - own
    counts = own + others / (1 + np.maximum(others[..., :1], 0.0) / strength)
    return Evidence.of(np.maximum(counts[..., 0], 0.0), counts[..., 1], counts[..., 2], reward_range)
