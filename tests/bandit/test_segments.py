import numpy as np
import pytest

from worker.bandit.segments import learn_pooling, segment_evidence

pytestmark = pytest.mark.filterwarnings("error")


def pooled(impressions, rates, segment, price=1.0):
    """The evidence of one of the segments, which are the rows; None is a new one."""
    impressions = np.broadcast_to(impressions, np.shape(rates))
    clicks = np.random.default_rng(0).binomial(impressions, rates)
    counts = np.stack([impressions, clicks * price, clicks * price**2], -1)
    segments, arms = np.nonzero(impressions)
    strength = learn_pooling(arms, segments, counts[segments, arms]).strength(segment)
    own = 0 * counts[0] if segment is None else counts[segment]
    return segment_evidence(own, counts.sum(0), strength, (0, price))


@pytest.mark.parametrize("rates", [[0.1, 0.3], [0, 0], [1, 1]])
def test_a_lone_segment_has_exactly_its_own_counts(rates):
    assert pooled([900, 100], [rates], 0).impressions.tolist() == [900, 100]


def test_an_experiment_without_counts_pools_nothing():
    assert pooled(0, [[0.5, 0.5]], None).impressions.tolist() == [0, 0]


def test_a_new_segment_starts_from_what_the_others_know():
    evidence = pooled(20_000, [[0.02, 0.04]] * 20, None)
    assert evidence.mean == pytest.approx([0.02, 0.04], rel=0.03)
    assert ((evidence.impressions > 5000) & (evidence.impressions < 20_000)).all()


def test_it_borrows_little_where_segments_differ():
    assert (pooled(20_000, [[0.02, 0.04], [0.04, 0.02]] * 10, None).impressions < 500).all()


@pytest.mark.parametrize("price", [1.0, 250.0])
def test_one_segment_that_disagrees_with_hundreds_follows_its_own_data(price):
    rates, impressions = [[0.04, 0.02]] + [[0.02, 0.04]] * 500, [[4000] * 2] + [[100_000] * 2] * 500
    assert pooled(impressions, rates, 0, price).mean == pytest.approx([0.04, 0.02], abs=0.007)
    assert (pooled(impressions, rates, 1, price).impressions > 105_000).all()


def test_one_lucky_click_does_not_set_a_segment_apart():
    evidence = pooled([[1, 0]] + [[50_000] * 2] * 5, [[1, 0]] + [[0.02, 0.04]] * 5, 0)
    assert evidence.mean == pytest.approx([0.02, 0.04], rel=0.05)
