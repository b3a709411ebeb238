import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worker.bandit.intervals import mean_intervals
from worker.bandit.lift import Group, estimate_lift
from worker.bandit.regret import estimate_regret
from worker.bandit.verdict import judge


def test_clicks_get_the_wilson_interval():
    clicks = [0, 0, 81, 20]
    lower, upper = mean_intervals([0, 20, 263, 20], clicks, clicks, (0, 1))
    assert lower == pytest.approx([0, 0, 0.2553, 0.8389], abs=1e-4)
    assert upper == pytest.approx([1, 0.1611, 0.3662, 1], abs=1e-4)


def test_many_rewards_get_the_normal_interval_whatever_the_range():
    rewards = np.random.default_rng(0).normal(10, 2, 100_000)
    lower, upper = mean_intervals([len(rewards)], [rewards.sum()], [rewards @ rewards], (-50, 1000))
    assert (upper - lower) / 2 == pytest.approx(1.96 * 2 / np.sqrt(len(rewards)), rel=0.01)


def test_no_reward_yet_leaves_room_on_both_sides_of_zero():
    lower, upper = mean_intervals([100], [0], [0], (-1, 1))
    assert lower < -0.03
    assert upper > 0.03


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 10**12), st.integers(0, 10**12), st.floats(0, 1)), max_size=4),
    st.sampled_from([(0, 1), (-1, 0), (-5, 1e9), (0, 1e-9), (-1e100, 1e100)]),
)
@pytest.mark.filterwarnings("error")
def test_every_statistic_is_finite_even_with_more_rewards_than_impressions(arms, reward_range):
    low, high = reward_range
    impressions, rewards, place = np.array(arms, dtype=float).reshape(-1, 3).T
    size = low + place * (high - low)
    totals = impressions, rewards * size, rewards * size**2

    lower, upper = mean_intervals(*totals, reward_range)
    assert np.all((low <= lower) & (lower <= upper) & (upper <= high))
    chances = judge(*totals, reward_range).chances
    assert np.all(chances >= 0)
    assert chances.sum() == pytest.approx(min(len(arms), 1))
    regret = estimate_regret(*totals, reward_range)
    assert 0 <= regret.lower <= regret.estimate <= regret.upper < np.inf
    groups = [Group(*arm) for arm in zip(*totals, strict=True)]
    if groups and (lift := estimate_lift(groups[0], groups[-1], reward_range)):
        for interval in filter(None, lift):
            assert -np.inf < interval.lower <= interval.estimate <= interval.upper < np.inf
