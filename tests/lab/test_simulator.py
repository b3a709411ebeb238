import tracemalloc

import numpy as np
import pytest

from worker.bandit.choice import Rules, choose, tally
from worker.bandit.evidence import Evidence
from worker.bandit.policies import POLICIES, parse_policy
from worker.errors import UserError
from worker.lab.late import LateClicks
from worker.lab.problems import Problem, from_means, from_report
from worker.lab.simulator import Plan, simulate
from worker.lab.spread import spread

pytestmark = pytest.mark.filterwarnings("error")


def regret(policy, problem, plan):
    return simulate(parse_policy(policy), problem, plan).regret[-1]


# From an independent simulation.
@pytest.mark.parametrize(
    ("policy", "expected"), [("ucb1", 98.5), ("ucb1-tuned", 15.4), ("kl-ucb", 26.3), ("thompson", 18.5)]
)
def test_regret_on_three_slot_machines(policy, expected):
    assert regret(policy, from_means(".3,.7,.5"), Plan(10_000, 100)) == pytest.approx(expected, rel=0.15)


def test_auto_beats_thompson_on_many_similar_arms():
    tests = list(0.015 * np.exp(0.3 * np.random.default_rng(0).standard_normal((100, 20))))
    problem, plan = Problem(list("x" * 20), tests), Plan(100_000, batch=500)
    assert regret("auto", problem, plan) < 0.7 * regret("thompson", problem, plan)


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("size", [30, 1000])
def test_a_batch_is_spread_as_serving_spreads_it(name, size):
    policy, rng = parse_policy(name), np.random.default_rng(0)
    evidence = Evidence.of_clicks(*np.tile([[[300.0, 4000, 700, 90, 2]], [[90, 1400, 230, 20, 0]]], (200, 1)))
    counts = spread(policy, evidence, size, rng)
    served = tally(choose(Rules(policy), evidence, size, rng).arms, 5)
    assert (counts.sum(-1) == size).all()
    assert (counts >= 0).all()
    assert counts.mean(0) == pytest.approx(served.mean(0), rel=0.1, abs=0.01 * size + 2.5)


def test_late_clicks_arrive_and_are_corrected_for():
    rng = np.random.default_rng(0)
    world = LateClicks((50, 2), 2000, 100, rng)
    for done in range(0, 21_000, 100):
        shown = np.tile([100.0, 0] if done < 20_000 else [0.0, 100], (50, 1))
        world.add(shown, rng.binomial(shown.astype(int), 0.2), 100)
    clicks = world.clicks.sum(0)
    assert clicks[1] / 50_000 == pytest.approx(0.2 * (1 - 2 * (1 - np.exp(-0.5))), rel=0.06)
    assert clicks / world.effective_impressions().sum(0) == pytest.approx([0.2, 0.2], rel=0.06)


@pytest.mark.parametrize(("batch", "delay"), [(1, 0), (20, 100)])
def test_memory_does_not_grow_with_the_rounds(batch, delay):
    peaks = []
    for batches in 200, 200, 1000:
        tracemalloc.start()
        regret("ucb1", from_means(".3,.7"), Plan(batch * batches, 4, batch, delay))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_a_live_experiment_is_imitated_in_its_own_units():
    stats = {
        name: {"impressions": n, "reward_sum": s}
        for name, n, s in [("a", 10, -10), ("b", 10, 30), ("c", 0, 0)]
    }
    problem = from_report({"name": "home", "reward_range": [-1, 3], "stats": stats})
    outcome = simulate(parse_policy("ucb1"), problem, Plan(2))
    assert (problem.arms, outcome.regret[-1], outcome.reward) == (["a", "b"], 4, 2)
    with pytest.raises(UserError, match="'home' has no impressions yet"):
        from_report({"name": "home", "stats": {"c": stats["c"]}})
