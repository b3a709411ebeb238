"""Runs a policy that learns against a log, by rejection sampling (Li, Chu, Langford and Wang, 2011)."""

from collections.abc import Iterable

import numpy as np

from worker.bandit.choice import Rules, choose
from worker.bandit.evidence import Evidence, Floats, RewardRange
from worker.bandit.policies import Policy
from worker.lab.evaluate_log import Rows


def replay(
    policy: Policy,
    log: Iterable[Rows],
    arms: int,
    least_propensity: float,
    reward_range: RewardRange,
    batch: int,
    rng: np.random.Generator,
) -> Floats:
    """The impressions, reward sums and sums of squares that the policy earned, by arm.

    Rows are thinned until every arm is as likely as any other. Each selection then takes the reward of the
    next row that shows its arm, so the policy meets what it would have met live, in a shorter run.
    """
    rules, totals = Rules(policy), np.zeros((3, arms))
    counts, sums, squares = totals
    thinning, choosing = rng.spawn(2)  # Apart, so that every policy is offered the same rows.
    selections: list[int] = []
    for rows in log:
        kept = thinning.random(len(rows.arm)) * rows.propensity < least_propensity
        for arm, reward in zip(rows.arm[kept].tolist(), rows.reward[kept].tolist(), strict=True):
            if not selections:
                evidence = Evidence.of(counts, sums, squares, reward_range)
                selections = choose(rules, evidence, batch, choosing).arms[::-1].tolist()
            if arm == selections[-1]:
                selections.pop()
                counts[arm] += 1
                sums[arm] += reward
                squares[arm] += reward * reward
    return totals
