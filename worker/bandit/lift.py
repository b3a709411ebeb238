"""What the bandit earned over the holdout's uniform choice."""

import math
from typing import NamedTuple

from worker.bandit.evidence import RewardRange
from worker.bandit.intervals import Interval, mean_interval


class Group(NamedTuple):
    """A group's totals over all arms."""

    impressions: float
    reward_sum: float
    reward_squares: float


class Lift(NamedTuple):
    absolute: Interval
    """Extra reward an impression."""
    relative: Interval | None
    """0.25 is a quarter more than the holdout. None until both means are known to be above 0."""
    extra_reward: Interval
    """The absolute lift over all of the bandit group's impressions."""


def estimate_lift(bandit: Group, holdout: Group, reward_range: RewardRange) -> Lift | None:
    """None while a group has no impressions.

    The groups' Wilson intervals are combined as Newcombe (1998) does, which stays sound when a small
    holdout has few clicks; for the ratio, on the log scale.
    """
    if min(bandit.impressions, holdout.impressions) <= 0:
        return None
    ours, theirs = mean_interval(*bandit, reward_range), mean_interval(*holdout, reward_range)
    absolute = _difference(ours, theirs)
    relative = None
    if min(*ours, *theirs) > 0:
        log_ratio = _difference(Interval(*map(math.log, ours)), Interval(*map(math.log, theirs)))
        relative = Interval(*map(math.expm1, log_ratio))
    return Lift(absolute, relative, Interval(*(float(end * bandit.impressions) for end in absolute)))


def _difference(a: Interval, b: Interval) -> Interval:
    gap = a.estimate - b.estimate
    return Interval(
        gap,
        gap - math.hypot(a.estimate - a.lower, b.upper - b.estimate),
        gap + math.hypot(a.upper - a.estimate, b.estimate - b.lower),
    )
