import numpy as np

from benchmarks.lab.common import at_most, near, regret, regrets
from worker.bandit.evidence import Evidence
from worker.bandit.policies import POLICIES, parse_policy
from worker.lab.spread import spread

COLUMNS = "ucb1", "ucb1:c=1.5", "ucb1-tuned", "kl-ucb", "thompson", "epsilon-greedy"
# (rounds, batch, runs): the rows that are played side by side. Most are from Auer et al. (2002).
TABLE = {
    (10**4, 1, 600): [(".3 .7 .5", [0.3, 0.7, 0.5], (98.5, 77.1, 15.4, 26.3, 18.5, 117))],
    (10**5, 1, 300): [
        (".9 .6", [0.9, 0.6], (70, 53, 8.7, 10.1, 8.1, 754)),
        (".9 .8", [0.9, 0.8], (175, 132, 25, 23, 15, 263)),
        (".55 .45", [0.55, 0.45], (170, 135, 26, 50, 29, 271)),
    ],
    (10**5, 1, 60): [
        (".9, 9 x .6", [0.9] + [0.6] * 9, (629, 473, 83, 92, 66, 1386)),
        (".9, 9 x .8", [0.9] + [0.8] * 9, (1516, 1203, 239, 205, 124, 539)),
        (".55, 9 x .45", [0.55] + [0.45] * 9, (1501, 1181, 226, 430, 247, 729)),
    ],
    # A hundred rounds hold about one click here, so batches change little but the time taken.
    (10**6, 100, 150): [("0.5% to 1.4%", np.arange(5, 15) / 1000, (3533, 3398, 919, 552, 290, 625))],
}


def theorem_1(means, rounds):
    gaps = np.max(means) - np.array(means)
    return (8 * np.log(rounds) / gaps[gaps > 0]).sum() + (1 + np.pi**2 / 3) * gaps.sum()


def table(_):
    """mean regret on Bernoulli arms"""
    for (rounds, batch, runs), rows in TABLE.items():
        means = np.repeat([row[1] for row in rows], runs, 0)
        found = {p: regrets(p, means, rounds, batch).reshape(-1, runs).mean(1) for p in (*COLUMNS, "auto")}
        for at, (name, arms, figures) in enumerate(rows):
            for policy, expected in zip(COLUMNS, figures, strict=True):
                yield near(f"{name}, {policy}", found[policy][at], expected)
            yield at_most(
                f"{name}, ucb1 over Theorem 1's bound", found["ucb1"][at], theorem_1(arms, rounds), 1
            )
            yield at_most(f"{name}, auto over thompson", found["auto"][at], found["thompson"][at], 1.2)


def revenue(_):
    """regret in [0, 1000] when 2%, 2.5%, 3% and 4% buy for about 20; 100,000 rounds in batches of 100"""
    rates, found = np.array([0.02, 0.025, 0.03, 0.04]), {}
    for name in POLICIES:
        policy, rng, counts = parse_policy(name), np.random.default_rng(0), np.zeros((3, 100, len(rates)))
        for _ in range(1000):
            shown = spread(policy, Evidence.of(*counts, (0, 1000)), 100, rng)
            orders = rng.binomial(shown.astype(int), rates)
            prices = rng.gamma(4, 5, (orders.max(), *orders.shape))
            prices *= np.arange(len(prices))[:, None, None] < orders
            counts += shown, prices.sum(0), (prices**2).sum(0)
        found[name] = 20 * regret(counts[0], rates).mean()
    yield ", ".join(f"{name} {value:,.0f}" for name, value in found.items()), None
    yield at_most("auto over the best other", found.pop("auto"), min(found.values()), 1.2)
