import numpy as np
import pytest

from worker.bandit.choice import Rules, choose, upper_bounds
from worker.bandit.evidence import Evidence
from worker.bandit.policies import POLICIES, build_policy, parse_policy
from worker.bandit.policies.base import Field
from worker.bandit.policies.kl_ucb import kl_bound
from worker.bandit.policies.thompson import chance_of_largest

pytestmark = pytest.mark.filterwarnings("error")


def clicks(impressions, sums):
    return Evidence.of(impressions, sums, sums)


# From McCaffrey, The UCB1 Algorithm for Multi-Armed Bandit Problems (2019).
@pytest.mark.parametrize(
    ("t", "sums", "counts", "bounds"),
    [(2, [1, 1, 0], [2, 1, 1], [1.33, 2.18, 1.18]), (5, [1, 3, 0], [2, 4, 1], [1.77, 1.65, 1.79])],
)
def test_ucb1_gives_the_published_bounds(t, sums, counts, bounds):
    evidence = clicks(counts, sums)
    found = parse_policy("ucb1").index(evidence, evidence.impressions, Field(t, 3))
    assert found == pytest.approx(bounds, abs=0.005)


@pytest.mark.parametrize(
    ("policy", "bounds"),
    [
        ("ucb1", [0.7239, 0.7717]),
        ("ucb1:c=1.5", [0.7073, 0.7219]),
        ("ucb1-tuned", [0.6438, 0.5314]),
        ("ucb-normal", [0.7718, 0.9176]),
        ("kl-ucb", [0.6595, 0.5849]),
    ],
)
def test_bounds_follow_their_formulas(policy, bounds):
    assert upper_bounds(parse_policy(policy), clicks([900, 100], [540, 40])) == pytest.approx(
        bounds, abs=1e-4
    )


def test_the_kl_bound_solves_its_equation_at_every_rate():
    p, divergence = np.array([[1e-5], [0.02], [0.5], [0.9]]), 10.0 ** np.arange(-8, 1)
    q = kl_bound(p, divergence)
    found = p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))
    assert (q > p).all()
    assert found / divergence == pytest.approx(1, rel=1e-4)
    assert kl_bound(np.array([0.0, 1.0]), np.array(0.5)) == pytest.approx([1 - np.exp(-0.5), 1])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([1, 1], [1, 2]),
        ([5, 9, 3], [1, 1, 1]),
        ([1, 20, 2000], [1, 1000, 100_000]),
        ([2000, 2050, 1], [100_000, 100_000, 100]),
        ([3] * 29 + [6], [200] * 30),
        ([2e7, 2e7 + 5000], [1e9, 1e9]),
    ],
)
def test_thompsons_chances_are_those_of_real_draws(a, b):
    a, b = np.array(a, float), np.array(b, float)
    winners = np.random.default_rng(0).beta(a, b, (40_000, len(a))).argmax(1)
    assert chance_of_largest(a, b, a > 0) == pytest.approx(np.bincount(winners) / 40_000, abs=0.015)


@pytest.mark.parametrize(
    ("policy", "chances"),
    [
        ("epsilon-greedy:epsilon=0.3", [0.45, 0.1, 0.45]),
        ("epsilon-greedy:epsilon=0.9,decay=0.01", [0.45, 0.1, 0.45]),
    ],
)
def test_epsilon_greedy_splits_the_greedy_share_between_equals(policy, chances):
    evidence = clicks([50, 50, 100], [20, 10, 40])
    found = choose(Rules(parse_policy(policy)), evidence, 1, np.random.default_rng(0)).probabilities
    assert found == pytest.approx(chances)


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize(("low", "high"), [(0, 1000), (-5, 10), (-1, 0)])
def test_a_policy_sees_the_same_in_any_reward_range(name, low, high):
    counts, hits = np.array([900, 100, 300]), np.array([540, 40, 170])
    sums, squares = hits * high + (counts - hits) * low, hits * high**2 + (counts - hits) * low**2
    bounds = upper_bounds(parse_policy(name), Evidence.of(counts, sums, squares, (low, high)), (low, high))
    assert bounds == pytest.approx(
        low + (high - low) * upper_bounds(parse_policy(name), clicks(counts, hits))
    )


@pytest.mark.parametrize("name", POLICIES)
def test_odd_counts_still_give_a_choice(name):
    """Rewards ahead of their impressions, faded counts, only hits, and a trillion impressions."""
    evidence = clicks([0, 2, 1e-9, 1e-200, 50, 1e12, 1e12], [3, 5, 1e-10, 0, 50, 1e12, 0])
    rules = Rules(parse_policy(name))
    arms, chances = choose(rules, evidence, 300, np.random.default_rng(0))
    assert (arms == 6).mean() < 0.03
    assert chances is None or chances.sum() == pytest.approx(1)
    assert (upper_bounds(rules.policy, evidence)[[1, 4, 5]] > 0.99).all()


def test_auto_keeps_trying_an_arm_that_pays_seldom_beside_one_that_always_pays_a_little():
    evidence = Evidence.of([1e6, 200], [1e4, 0], [100, 0])
    assert choose(Rules(parse_policy("auto")), evidence, 1, np.random.default_rng(0)).arms == [1]


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("ucb2", {}, "no policy 'ucb2'.*ucb1"),
        ("ucb1", {"epsilon": 1}, "no parameter 'epsilon': it takes c"),
        ("auto", {"c": 1}, "it takes none"),
        *(("ucb1", {"c": c}, "c must be a number") for c in (0, -1, np.nan, np.inf, "2", True, None)),
        ("epsilon-greedy", {"epsilon": 1.5}, "epsilon must be a number from 0 to 1"),
    ],
)
def test_a_bad_policy_is_refused_by_name(name, parameters, message):
    with pytest.raises(ValueError, match=message):
        build_policy(name, parameters)
