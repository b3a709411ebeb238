import numpy as np
import pytest

from worker.bandit.regret import estimate_regret


def regret(impressions, clicks):
    return estimate_regret(impressions, clicks, clicks, (0, 1))


def test_clear_differences_give_the_plain_sum_with_a_narrow_interval():
    found = regret([100_000, 100_000, 800_000], [1000, 1500, 16_000])
    assert found == pytest.approx((1500, 1380, 1610), rel=0.015)


def test_one_lucky_click_on_a_new_arm_changes_little():
    found = regret([100_000, 100_000, 800_000, 1], [1000, 1500, 16_000, 1])
    assert found.estimate == pytest.approx(1540, rel=0.02)


def test_equal_arms_cost_nothing():
    assert regret([200_000] * 5, [4000] * 5)[:2] == (0, 0)


def test_an_arm_never_shown_plays_no_part():
    assert regret([900, 0, 500], [90, 0, 10]) == regret([900, 500], [90, 10])


def test_regret_is_in_reward_units():
    impressions, clicks = [9000, 5000], np.array([900, 100])
    priced = estimate_regret(impressions, 20 * clicks, 400 * clicks, (-5, 100))
    assert priced == pytest.approx(20 * np.array(regret(impressions, clicks)))


def test_rewards_that_average_zero_still_show_their_regret():
    found = estimate_regret([10_000] * 2, [2000, -2000], [10_000] * 2, (-1, 1))
    assert found.estimate == pytest.approx(4000, rel=0.01)


@pytest.mark.parametrize("arms", [5, 2000])
def test_the_interval_covers_the_truth(arms):
    rng, covered = np.random.default_rng(1), 0
    for _ in range(40):
        means = rng.normal(0.02, 0.003, arms)
        found = regret([20_000] * arms, rng.binomial(20_000, means))
        covered += found.lower <= 20_000 * (means.max() - means).sum() <= found.upper
    assert covered >= 34
