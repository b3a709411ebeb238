import numpy as np
import pytest

from worker.bandit.choice import Rules, choose, choose_each, tally
from worker.bandit.evidence import Evidence
from worker.bandit.pending import settle
from worker.bandit.policies import POLICIES, parse_policy

pytestmark = pytest.mark.filterwarnings("error")
every_policy = pytest.mark.parametrize("name", POLICIES)
UCB1 = Rules(parse_policy("ucb1"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def clicks(impressions, sums):
    return Evidence.of(impressions, sums, sums)


def everyone(evidence, requests):
    return np.tile(np.arange(len(evidence.mean)), (requests, 1))


def in_a_block(rules, evidence, count, rng):
    return choose(rules, evidence, count, rng).arms


def by_request(rules, evidence, count, rng):
    return choose_each(rules, evidence, everyone(evidence, count), rng).arms[:, 0]


either_way = pytest.mark.parametrize("select", [in_a_block, by_request])


@either_way
@pytest.mark.parametrize("count", [1, 50])
def test_with_instant_feedback_it_is_ucb1(select, count, rng):
    counts, sums = np.zeros((2, 4))
    for t in range(400):
        bounds = [
            s / n + np.sqrt(2 * np.log(t) / n) if n else np.inf for n, s in zip(counts, sums, strict=True)
        ]
        arm = select(UCB1, clicks(counts, sums), count, rng)[0]
        assert bounds[arm] >= max(bounds) - 1e-12
        counts[arm] += 1
        sums[arm] += rng.random() < 0.2 * (arm + 1)


@either_way
@every_policy
@pytest.mark.parametrize("count", [1, 2])
def test_ties_fall_at_random(name, select, count, rng):
    rules, evidence = Rules(parse_policy(name)), clicks([500] * 3, [50] * 3)
    firsts = [select(rules, evidence, count, rng)[0] for _ in range(450)]
    assert np.bincount(firsts) == pytest.approx([150] * 3, abs=40)


@either_way
@every_policy
def test_new_arms_share_the_traffic_before_any_feedback(name, select, rng):
    arms = select(Rules(parse_policy(name)), clicks([0] * 10, [0] * 10), 1000, rng)
    assert np.bincount(arms) == pytest.approx([100] * 10, abs=30)
    assert len(set(arms[:32])) >= 8


@either_way
@pytest.mark.parametrize("name", ["ucb1", "kl-ucb", "auto"])
def test_many_at_once_fall_as_they_would_one_by_one(name, select, rng):
    rules, evidence = Rules(parse_policy(name)), clicks([300, 2000, 700, 90], [90, 700, 230, 20])
    pending = np.zeros(4)
    for _ in range(3000):
        pending[choose(rules, evidence.with_pending(pending), 1, rng).arms] += 1
    assert tally(select(rules, evidence, 3000, rng), 4) == pytest.approx(pending, abs=75)


def test_a_selection_counts_for_as_many_pulls_as_there_are_processes(rng):
    evidence = clicks([10_000, 10_400], [0, 0])
    assert choose(UCB1, evidence, 200, rng, step=1).arms.sum() == 0
    assert choose(UCB1, evidence, 200, rng, step=4).arms.sum() == pytest.approx(50, abs=8)


def test_a_block_reaches_the_leaders_of_ten_thousand_arms(rng):
    counts = np.full(10_000, 1000)
    counts[5000:5300] = 0
    arms = choose(UCB1, clicks(counts, 0 * counts), 256, rng).arms
    assert len(set(arms)) == 256
    assert (counts[arms] == 0).all()


@either_way
@every_policy
@pytest.mark.parametrize("impressions", [0, 3])
def test_an_arm_that_is_not_being_shown_gets_a_trickle(name, select, impressions, rng):
    evidence = clicks([1e6, impressions], [2e4, 0]).with_pending(np.array([0, 1e6]))
    assert 0.01 < select(Rules(parse_policy(name)), evidence, 4000, rng).mean() < 0.04


def test_only_the_candidates_count(rng):
    """With the third arm's impressions in t, the second would have the larger bound."""
    evidence = clicks([900, 100, 1e9], [540, 30, 1e9])
    for candidates in [0, 1, -1], [1, -1, 0]:
        assert choose_each(UCB1, evidence, np.array([candidates]), rng).arms == [[0]]


@every_policy
def test_a_ranking_has_different_candidates_with_the_best_first(name, rng):
    evidence = clicks([1e6] * 20, np.arange(20) * 4e4)
    candidates = np.array([rng.permutation(20), [3, 9] + [-1] * 18] * 50)
    arms, chances = choose_each(Rules(parse_policy(name)), evidence, candidates, rng, k=20)
    assert (np.sort(arms) == np.sort(candidates)).all()
    assert (arms[::2, :3] == [19, 18, 17]).all(1).mean() > 0.7
    assert (arms[1::2, 2:] == -1).all()
    assert chances is None or ((chances > 0) == (arms >= 0)).all()
    assert chances is None or chances[::2, -1] == pytest.approx(1)


def test_a_ranking_among_many_has_the_best_in_order_and_breaks_ties_at_random(rng):
    evidence = clicks([1e6] * 1000, [1e5] * 997 + [5e5, 9e5, 7e5])
    arms = choose_each(UCB1, evidence, everyone(evidence, 200), rng, k=5, step=0).arms
    assert (arms[:, :3] == [998, 999, 997]).all()
    assert (arms[:, 3] != arms[:, 4]).all()
    assert len(np.unique(arms[:, 3:])) > 250


@pytest.mark.parametrize("name", ["thompson", "epsilon-greedy"])
@pytest.mark.parametrize("shares", [(0, 1), (0.1, 0.4)])
def test_propensities_match_the_observed_shares(name, shares, rng):
    rules, evidence = Rules(parse_policy(name), *shares), clicks([900, 1000, 400, 300], [20, 28, 9, 3])
    arms, chances = choose(rules, evidence, 20_000, rng)
    assert tally(arms, 4) / 20_000 == pytest.approx(chances, abs=0.01)
    arms, by_slot = choose_each(rules, evidence, everyone(evidence, 8000), rng, k=2)
    assert by_slot[:64, 0] == pytest.approx(chances[arms[:64, 0]], abs=1e-5)
    # Without pending pulls the chances stay the same, so each whole ranking has one chance.
    arms, by_slot = choose_each(rules, evidence, everyone(evidence, 8000), rng, k=2, step=0)
    _, first, times = np.unique(arms, axis=0, return_index=True, return_counts=True)
    assert times / 8000 == pytest.approx(by_slot[first].prod(-1), abs=0.02)


@pytest.mark.parametrize("name", ["thompson", "epsilon-greedy"])
def test_propensities_hold_deep_in_a_ranking(name, rng):
    rules, evidence = Rules(parse_policy(name)), clicks([1000] * 20, np.arange(20) + 20)
    arms, chances = choose_each(rules, evidence, everyone(evidence, 4000), rng, k=19)
    # In the last slot two arms are left. The one with the larger chance must be drawn that often.
    assert (chances[:, -1] > 0.5 + 1e-9).mean() == pytest.approx(
        (np.maximum(chances[:, -1], 1 - chances[:, -1]) * (abs(chances[:, -1] - 0.5) > 1e-9)).mean(), abs=0.03
    )
    # An arm's inverse propensity averages the number of arms that were left to draw from.
    assert (1 / chances[:, 16:]).mean(0) == pytest.approx([4, 3, 2], rel=0.1)
    assert all(len(set(ranking)) == 19 for ranking in arms.tolist())


@either_way
@every_policy
def test_shares_are_bounded_under_every_policy(name, select, rng):
    rules, evidence = Rules(parse_policy(name), 0.1, 0.45), clicks([1e6] * 4, [9e5, 6e5, 1e5, 0])
    shares = tally(select(rules, evidence, 10_000, rng), 4) / 10_000
    assert shares[0] == pytest.approx(0.45, abs=0.02)
    assert shares.min() > 0.09
    assert name in ("epsilon-greedy", "thompson") or shares[1] == pytest.approx(0.35, abs=0.02)


@either_way
@every_policy
def test_max_share_holds_back_a_new_arm(name, select, rng):
    rules, evidence = Rules(parse_policy(name), max_share=0.3), clicks([1e6] * 4 + [0], [2e4] * 4 + [0])
    arms = np.array([select(rules, evidence, 40, rng) for _ in range(60)])
    assert (arms == 4).mean() == pytest.approx(0.3, abs=0.03)


@either_way
@every_policy
@pytest.mark.parametrize("shares", [(0.6, 1), (0, 0.2)])
def test_bounds_that_cannot_be_met_give_an_even_split(name, select, shares, rng):
    arms = select(Rules(parse_policy(name), *shares), clicks([1e6] * 3, [9e5, 10, 0]), 3000, rng)
    assert np.bincount(arms) == pytest.approx([1000] * 3, abs=100)


@pytest.mark.parametrize(
    ("outstanding", "mark", "impressions", "seconds", "left"),
    [
        (500, 40, 40, 3600, 500),  # never shown since: all of it stays
        (50, 40, 60, 0, 30),
        (50, 40, 60, 30, 15),
        (50, 40, 200, 0, 0),
        (5000, 0, 1, 0, 101),  # shown at last
        (50, 40, 60, -30, 30),  # another machine's clock is ahead
    ],
)
def test_impressions_settle_outstanding_selections(outstanding, mark, impressions, seconds, left):
    assert settle(*np.array([[outstanding], [mark], [impressions]], float), seconds) == pytest.approx([left])
