import numpy as np

from benchmarks.lab.common import at_most, clicks_of, regret
from worker.bandit.evidence import Evidence
from worker.bandit.policies import parse_policy
from worker.bandit.segments import learn_pooling, segment_evidence
from worker.lab.spread import spread
from worker.store.counts import FADED, fading

POLICIES = "thompson", "auto", "ucb1"


def _judged(policy, line):
    """UCB1 is only reported: at click rates it is close to an even split either way."""
    return (line[0].rpartition(",")[0], None) if policy == "ucb1" else line


def segmented(policy, means, pooled, runs=100):
    """`means` is by segment and arm."""
    policy, rng, means = parse_policy(policy), np.random.default_rng(0), np.array(means)
    counts = np.zeros((runs, *means.shape, 3))
    segment, arm = np.indices(means.shape).reshape(2, -1)
    for batch in range(1000):
        whole = counts.sum(1, keepdims=True)
        if not pooled:
            shown = spread(policy, Evidence.of(*np.moveaxis(whole, -1, 0)), 100, rng) / len(means)
            won = clicks_of(shown * len(means), means.mean(0), rng) / len(means)
        else:
            if batch < 20 or batch % 10 == 0:  # serving keeps it for a second
                strengths = [learn_pooling(arm, segment, run.reshape(-1, 3)).strengths for run in counts]
            evidence = segment_evidence(counts, whole, np.array(strengths)[..., None, None])
            shown = spread(policy, evidence, 100 // len(means), rng)
            won = clicks_of(shown, means, rng)
        counts += np.stack([shown, won, won], -1)
    return regret(counts[..., 0], means).sum(-1).mean()


def segments(_):
    """regret with segments over that without; 100,000 rounds split evenly, in batches of 100"""
    for name, means, most in [
        ("opposite: (2%, 4%) and (4%, 2%)", [[0.02, 0.04], [0.04, 0.02]], 0.1),
        ("alike: 50 x (2%, 3%, 4%)", [[0.02, 0.03, 0.04]] * 50, 1.5),
    ]:
        for policy in POLICIES:
            found = segmented(policy, means, pooled=True), segmented(policy, means, pooled=False, runs=1000)
            yield _judged(policy, at_most(f"{name}, {policy}", *found, most))


def swapped(policy, half_life, runs=200):
    """The counts fade as the store's running sums do. The half-life is in rounds."""
    policy, rng, lost = parse_policy(policy), np.random.default_rng(0), 0
    counts, left = np.zeros((3, runs, 2)), fading(np.array([100.0]), half_life or np.inf)[0, FADED]
    for done in range(0, 200_000, 100):
        means = [0.04, 0.02] if done < 100_000 else [0.02, 0.04]
        shown = spread(policy, Evidence.of(*counts), 100, rng)
        won = clicks_of(shown, means, rng)
        counts = (counts + np.array([shown, won, won])) * left[:, None, None]
        lost += regret(shown, means).mean()
    return lost


def swap(_):
    """4% and 2% trade places midway in 200,000 rounds: regret with a half-life of 10,000 over that without"""
    for policy in POLICIES:
        yield _judged(policy, at_most(policy, swapped(policy, 10_000), swapped(policy, None), 1 / 3))
