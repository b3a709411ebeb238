import importlib.util
import random
import time
import tracemalloc
from functools import partial

import numpy as np

from worker.bandit.choice import Rules, choose, choose_each
from worker.bandit.evidence import Evidence
from worker.bandit.policies import POLICIES, parse_policy
from worker.lab.problems import from_means
from worker.lab.simulator import Plan, simulate

ROUNDS = 10_000


def _least_seconds(*works, repeats=5):
    """The best CPU time of each, taken in turns so that all meet the same noise."""
    seconds = np.zeros((repeats, len(works)))
    for repeat, at in np.ndindex(seconds.shape):
        started = time.process_time()
        works[at]()
        seconds[repeat, at] = time.process_time() - started
    return seconds.min(0)


def _river(policy, means, rounds):
    from river import bandit, proba

    player = bandit.UCB(delta=1) if policy == "ucb1" else bandit.ThompsonSampling(proba.Beta())
    arms = list(range(len(means)))
    for _ in range(rounds):
        arm = player.pull(arms)
        player.update(arm, random.random() < means[arm])


def _mabwiser(policy, means, rounds):
    from mabwiser.mab import MAB, LearningPolicy

    arms = list(range(len(means)))
    player = MAB(
        arms, LearningPolicy.UCB1(alpha=1) if policy == "ucb1" else LearningPolicy.ThompsonSampling()
    )
    player.fit(arms, [1] * len(arms))  # It would never try an arm by itself.
    for _ in range(rounds):
        arm = player.predict()
        player.partial_fit([arm], [int(random.random() < means[arm])])


def against_others(_):
    """pulls a second, with feedback after each pull"""
    if not all(map(importlib.util.find_spec, ("river", "mabwiser"))):
        yield 'skipped: it needs river and MABWiser, from pip install -e ".[bench]"', None
        return
    for name, text in {".3 .7 .5": ".3,.7,.5", ".9, 9 x .8": ".9" + ",.8" * 9}.items():
        problem = from_means(text)
        means = problem.tests[0].tolist()
        for policy in "ucb1", "thompson":
            ours = [partial(simulate, parse_policy(policy), problem, Plan(ROUNDS, runs)) for runs in (100, 1)]
            theirs = partial(_river, policy, means, ROUNDS), partial(_mabwiser, policy, means, 1000)
            many, one, river, mabwiser = (100 * ROUNDS, ROUNDS, ROUNDS, 1000) / _least_seconds(*ours, *theirs)
            yield (
                f"{name}, {policy}: 100 runs {many:,.0f}, one run {one:,.0f}, river {river:,.0f}, MABWiser "
                f"{mabwiser:,.0f}; {many / river:.1f} and {many / mabwiser:.0f} times theirs, at least 20",
                many >= 20 * max(river, mabwiser),
            )


def memory(_):
    """the most that simulate allocates, at 100 runs"""
    for batch, delay in (1, 0), (100, 5000):
        peaks = []
        for batches in 200, 300, 3000:  # the first only warms up
            tracemalloc.start()
            simulate(parse_policy("ucb1"), from_means(".3,.7,.5"), Plan(batch * batches, 100, batch, delay))
            peaks.append(tracemalloc.get_traced_memory()[1] / 1024)
            tracemalloc.stop()
        text = (
            f"batch {batch}, delay {delay}: {peaks[1]:,.0f} KiB, and {peaks[2]:,.0f} at ten times the rounds"
        )
        yield text, peaks[2] < 1.1 * peaks[1]


def selection(_):
    """µs a selection among 30 arms: alone; in a block of 256; in 32 requests with 20 candidates each"""
    rng = np.random.default_rng(0)
    impressions = rng.integers(1000, 100_000, 30)
    evidence = Evidence.of(impressions, *[rng.binomial(impressions, 0.02)] * 2)
    candidates = np.array([rng.permutation(30)[:20] for _ in range(32)])
    for name in POLICIES:
        rules = Rules(parse_policy(name))
        works = [partial(choose, rules, evidence, count, rng) for count in (1, 256)]
        works.append(partial(choose_each, rules, evidence, candidates, rng))
        costs = 1e6 * np.array([_least_seconds(work, repeats=200)[0] for work in works]) / (1, 256, 32)
        yield f"{name}: " + "; ".join(f"{cost:.1f}" for cost in costs), None
