"""One run, round by round, for someone who is learning the algorithm."""

from collections.abc import Iterator
from copy import deepcopy

import numpy as np

from worker.bandit.choice import upper_bounds
from worker.bandit.evidence import Evidence, Floats
from worker.bandit.policies import Policy, RandomPolicy
from worker.lab.problems import Problem
from worker.lab.simulator import Plan, groups, play


def trace(policy: Policy, problem: Problem, plan: Plan) -> Iterator[str]:
    """A line for each batch of the first run that `simulate` plays: what the policy saw, and then chose."""
    means = next(groups(problem, plan.runs))
    seen = Evidence.of(*np.zeros((3, *means.shape)))
    pulls, clicks = np.zeros((2, means.shape[1]))
    for batch, moment in enumerate(
        play(policy, means, plan, np.random.default_rng(plan.seed), problem.table)
    ):
        if isinstance(policy, RandomPolicy):
            scores = "chances " + _row(policy.chances(seen, np.ones(means.shape, dtype=bool)), "5.3f", 3)
        else:
            scores = "bounds " + _row(upper_bounds(policy, seen), "5.3f", 3)
        shown, won = moment.pulls[0] - pulls, moment.clicks[0] - clicks
        chosen = ", ".join(
            problem.arms[arm] + (f" x{shown[arm]:.0f}" if plan.batch > 1 else "")
            for arm in shown.nonzero()[0]
        )
        yield (
            f"round {batch * plan.batch + 1:>3}  counts {_row(seen.impressions, '3.10g', 1)}  "
            f"sums {_row(seen.impressions * seen.mean, '3.10g', 1)}  {scores}  "
            f"chose {chosen}  earned {won.sum():.0f}"
        )
        pulls, clicks, seen = moment.pulls[0].copy(), moment.clicks[0].copy(), deepcopy(moment.evidence())


def _row(values: Floats, style: str, digits: int) -> str:
    return "[" + " ".join(format(value, style) for value in values[0].round(digits)) + "]"
