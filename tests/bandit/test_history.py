import numpy as np
import pytest

from worker.bandit.delay import BINS, ENDS
from worker.bandit.history import Buckets, effective_counts, learn_delay

pytestmark = pytest.mark.filterwarnings("error")
NOW = 1_800_000_020.0


def stored(cell, ages, rewards, joined=True):
    """Totals and minute buckets of these impressions."""
    starts, seconds = np.divmod(NOW - ages, 60)
    (cells, minutes), bucket = np.unique([cell, starts], axis=1, return_inverse=True)
    ones = np.ones(len(ages))
    columns = ones, rewards, rewards**2, ones * joined, seconds * joined, seconds**2 * joined
    sums = [np.bincount(bucket.ravel(), column) for column in columns]
    totals = np.column_stack([np.bincount(cell, column) for column in columns[:3]])
    return totals, Buckets(cells.astype(int), 60 * minutes, 0 * minutes + 60, *sums)


def traffic(spans, mean_delay, count=200_000):
    """Cells with a click rate of 10% that have been shown for `spans` seconds."""
    rng = np.random.default_rng(0)
    cell = rng.integers(len(spans), size=count)
    ages, delays = rng.random(count) * np.array(spans)[cell], rng.exponential(mean_delay, count)
    arrived = (rng.random(count) < 0.1) & (delays < ages)
    histogram = np.bincount(ENDS.searchsorted(delays[arrived], side="right"), minlength=BINS)
    return histogram.astype(float), *stored(cell, ages, 1.0 * arrived)


def corrected_means(histogram, totals, buckets, half_life=None):
    counts = effective_counts(totals, buckets, NOW, learn_delay(histogram, totals, buckets, NOW), half_life)
    return counts[:, 1] / counts[:, 0]


def test_instant_rewards_leave_the_totals_as_they_are():
    histogram, totals, buckets = traffic([100, 10], 0.01, count=1000)
    assert learn_delay(histogram, totals, buckets, NOW) is None
    assert effective_counts(totals, buckets, NOW, None, None) is totals


@pytest.mark.parametrize(("spans", "mean_delay"), [([3000, 200], 300), ([100, 8], 5), ([600, 45], 40)])
@pytest.mark.parametrize("half_life", [None, 600])
def test_a_new_arm_is_not_blamed_for_clicks_on_their_way(spans, mean_delay, half_life):
    histogram, totals, buckets = traffic(spans, mean_delay)
    assert totals[1, 1] / totals[1, 0] < 0.06
    assert corrected_means(histogram, totals, buckets, half_life) == pytest.approx([0.1, 0.1], rel=0.07)


def test_arms_compare_fairly_before_any_long_delay_could_be_seen():
    old, new = corrected_means(*traffic([400, 100], 1000, count=400_000))
    assert new == pytest.approx(old, rel=0.07)


def test_plain_impressions_await_nothing():
    delay = learn_delay(*traffic([3000], 300, count=5000), NOW)
    totals, buckets = stored(np.zeros(10, int), np.arange(10.0), np.zeros(10), joined=False)
    assert effective_counts(totals, buckets, NOW, delay, None)[0, 0] == 10


def test_counts_halve_with_each_half_life():
    totals, buckets = stored(np.arange(3), np.array([0.0, 600, 1200]), np.full(3, 3.0))
    totals = np.vstack([totals, [1000, 10, 10]])  # older than every bucket
    expected = np.outer([1, 0.5, 0.25, 0], [1, 3, 9])
    assert effective_counts(totals, buckets, NOW, None, 600) == pytest.approx(expected)
    assert effective_counts(totals, buckets, NOW, None, 30 * 86400)[3] == pytest.approx([500, 5, 5])


def test_an_experiment_without_recent_traffic_keeps_its_counts():
    histogram, totals, buckets = traffic([3000], 300, count=1000)
    empty = Buckets(*(column[:0] for column in buckets))
    assert corrected_means(histogram, totals, empty) == totals[:, 1] / totals[:, 0]
