import numpy as np
import pytest

from worker.bandit.lift import Group, estimate_lift


def test_the_interval_is_newcombes():
    lift = estimate_lift(Group(70, 56, 56), Group(80, 48, 48), (0, 1))
    assert lift.absolute == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)
    assert lift.relative.estimate == pytest.approx(1 / 3)
    assert lift.extra_reward == pytest.approx(70 * np.array(lift.absolute))


def test_there_is_no_lift_without_both_groups():
    assert estimate_lift(Group(100, 5, 5), Group(0, 0, 0), (0, 1)) is None
    assert estimate_lift(Group(0, 0, 0), Group(100, 5, 5), (0, 1)) is None


def test_a_holdout_with_no_clicks_yet_proves_nothing():
    lift = estimate_lift(Group(2000, 40, 40), Group(50, 0, 0), (0, 1))
    assert lift.absolute.lower < 0 < lift.absolute.estimate
    assert lift.relative is None


@pytest.mark.parametrize("holdout", [300, 5000])
def test_the_intervals_cover_the_truth_for_skewed_revenue(holdout):
    rng = np.random.default_rng(0)

    def group(impressions, rate):
        sales = rng.exponential(30, rng.binomial(impressions, rate))
        return Group(impressions, sales.sum(), sales @ sales)

    lifts = [estimate_lift(group(20 * holdout, 0.03), group(holdout, 0.02), (0, 1000)) for _ in range(500)]
    assert np.mean([each.absolute.lower <= 0.3 <= each.absolute.upper for each in lifts]) >= 0.92
    assert (
        np.mean([each.relative.lower <= 0.5 <= each.relative.upper for each in lifts if each.relative])
        >= 0.92
    )
