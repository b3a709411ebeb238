import numpy as np
import pytest

from worker.bandit.delay import BINS, ENDS, recency_at
from worker.bandit.groups import sums_by
from worker.bandit.history import effective_counts, learn_delay

pytestmark = pytest.mark.filterwarnings("error")
DAY = 86400.0


def stored(cell, ages, rewards, joined=True, half_life=np.inf):
    """The totals, the faded sums and the recency of these impressions, by cell."""
    values = np.column_stack([np.ones(len(ages)), rewards, rewards**2])
    columns = values, values * np.exp2(-ages / half_life)[:, None], recency_at(ages) * joined
    return [sums_by(cell, each, cell.max() + 1) for each in columns]


def traffic(spans, mean_delay, count=200_000, half_life=np.inf, is_fixed=False):
    """Cells with a click rate of 10% that have been shown for `spans` seconds."""
    rng = np.random.default_rng(0)
    cell = rng.integers(len(spans), size=count)
    ages, delays = rng.random(count) * np.array(spans)[cell], rng.exponential(mean_delay, count)
    delays = np.full(count, mean_delay) if is_fixed else delays
    arrived = (rng.random(count) < 0.1) & (delays < ages)
    histogram = np.bincount(ENDS.searchsorted(delays[arrived], side="right"), minlength=BINS)
    return histogram.astype(float), *stored(cell, ages, 1.0 * arrived, half_life=half_life)


def corrected_means(histogram, totals, faded, recency, half_life=np.inf):
    counts = effective_counts(faded, recency, learn_delay(histogram, recency), half_life)
    return counts[:, 1] / counts[:, 0]


def test_instant_rewards_leave_the_totals_as_they_are():
    histogram, totals, _, recency = traffic([100, 10], 0.01, count=1000)
    assert learn_delay(histogram, recency) is None
    assert effective_counts(totals, recency, None, np.inf) is totals


@pytest.mark.parametrize(
    ("spans", "mean_delay"), [([3000, 200], 300), ([100, 8], 5), ([600, 45], 40), ([6.5 * DAY, DAY], 2 * DAY)]
)
@pytest.mark.parametrize("delays_a_half_life", [np.inf, 2])
def test_a_new_arm_is_not_blamed_for_clicks_on_their_way(spans, mean_delay, delays_a_half_life):
    half_life = max(delays_a_half_life * mean_delay, 600)
    histogram, totals, *rest = traffic(spans, mean_delay, half_life=half_life)
    assert totals[1, 1] / totals[1, 0] < 0.06
    assert corrected_means(histogram, totals, *rest, half_life) == pytest.approx([0.1, 0.1], rel=0.07)


def test_clicks_that_all_take_a_minute_are_waited_for():
    assert corrected_means(*traffic([3000, 150], 60, is_fixed=True)) == pytest.approx([0.1, 0.1], rel=0.07)


def test_arms_compare_fairly_before_any_long_delay_could_be_seen():
    old, new = corrected_means(*traffic([400, 100], 1000, count=400_000))
    assert new == pytest.approx(old, rel=0.07)


def test_plain_impressions_await_nothing():
    histogram, _, _, recency = traffic([3000], 300, count=5000)
    totals, _, none = stored(np.zeros(10, int), np.arange(10.0), np.zeros(10), joined=False)
    assert effective_counts(totals, none, learn_delay(histogram, recency), np.inf)[0, 0] == 10


def test_an_experiment_without_recent_traffic_keeps_its_counts():
    histogram, totals, faded, recency = traffic([3000], 300, count=1000)
    a_day_later = recency * recency_at(np.array(DAY))
    assert corrected_means(histogram, totals, faded, a_day_later) == pytest.approx(
        totals[:, 1] / totals[:, 0], rel=1e-3
    )
