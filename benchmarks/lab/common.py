import collections

import numpy as np

from worker.bandit.policies import parse_policy
from worker.lab.simulator import Plan, play


def regrets(policy, means, rounds, batch=1):
    """The regret of one run on each row of `means`."""
    moments = play(parse_policy(policy), means, Plan(rounds, batch=batch), np.random.default_rng(0))
    (last,) = collections.deque(moments, maxlen=1)
    return regret(last.pulls, means)


def regret(pulls, means):
    return (pulls * (np.max(means, -1, keepdims=True) - means)).sum(-1)


def clicks_of(shown, means, rng):
    return rng.binomial(shown.astype(int), means)


def near(title, found, expected):
    """`expected` is from an independent simulation, which has its own noise."""
    return f"{title}: {found:,.4g}, expected {expected:,g}", abs(found / expected - 1) <= 0.15


def at_most(title, found, baseline, most):
    return f"{title}: {found:,.1f} / {baseline:,.1f} = {found / baseline:.3f}, at most {most:.3g}", (
        found / baseline <= most
    )
