import numpy as np
import pytest

from worker.bandit.intervals import moments
from worker.bandit.verdict import has_won, judge


def verdict(impressions, clicks):
    return judge(impressions, clicks, clicks, (0, 1))


@pytest.mark.parametrize(
    ("impressions", "clicks", "winner"),
    [
        ([20_000, 20_000], [400, 800], 1),
        ([75, 2700, 225], [22, 1890, 112], 1),
        ([20_000, 20_000], [400, 460], None),
        ([20_000, 20_000, 20_000], [400, 800, 790], None),
        ([20_000, 20_000, 0], [400, 800, 0], None),
        ([100_000, 3], [1000, 3], None),
        ([20_000], [400], None),
        ([], [], None),
    ],
)
def test_a_winner_must_clearly_beat_every_other_arm(impressions, clicks, winner):
    assert verdict(impressions, clicks).winner == winner


def test_a_wide_reward_range_does_not_hide_a_winner():
    sales = np.array([400, 800])
    assert judge([20_000] * 2, 20 * sales, 500 * sales, (0, 10_000)).winner == 1


@pytest.mark.parametrize("rate", [0.01, 0.5])
def test_equal_arms_rarely_give_a_winner_however_often_one_looks(rate):
    clicks = np.random.default_rng(0).binomial(100, rate, (500, 1000, 2)).cumsum(axis=0)
    impressions = np.full(clicks.shape, 100).cumsum(axis=0)
    named = has_won(moments(impressions, clicks, clicks, (0, 1))).any(axis=(0, 2))
    assert 0.01 < named.mean() <= 0.05


@pytest.mark.parametrize(
    ("impressions", "clicks"),
    [
        ([5000, 5000, 5000], [100, 110, 90]),
        ([10**7, 10**7, 2000], [200_000, 200_300, 35]),
        ([50, 80], [30, 40]),
    ],
)
def test_chances_agree_with_draws_from_beta_posteriors(impressions, clicks):
    misses, prior_misses = np.subtract(impressions, clicks), sum(impressions) / sum(clicks) - 1
    draws = np.random.default_rng(0).beta(np.add(clicks, 1), misses + prior_misses, (100_000, len(clicks)))
    expected = np.bincount(draws.argmax(axis=1)) / len(draws)
    assert verdict(impressions, clicks).chances == pytest.approx(expected, abs=0.015)


def test_equal_counts_have_equal_chances():
    assert verdict([1000] * 10_000, [20] * 10_000).chances == pytest.approx(1e-4)


def test_a_new_arm_is_not_the_favourite_at_low_click_rates():
    assert 0.2 < verdict([100_000, 100_000, 0], [1000, 2000, 0]).chances[2] < 0.5
