import numpy as np
import pytest
from scipy.stats import binomtest

from lit_jax.evaluation import intervals


@pytest.mark.parametrize("right", [0, 1, 40, 103])
def test_independent_trials_get_wilsons_interval(right):
    hits, wanted = np.arange(103) < right, binomtest(right, 103).proportion_ci(method="wilson")
    for found in (intervals.fraction(hits), intervals.fraction(hits, np.arange(103))):
        assert found == pytest.approx((right / 103, *wanted))


def test_copies_of_a_caption_do_not_narrow_the_interval():
    hits, images = np.arange(50) < 20, np.arange(50)
    assert intervals.fraction(hits.repeat(5), images.repeat(5)) == pytest.approx(intervals.fraction(hits))


def test_intervals_cover_the_truth_when_captions_share_an_image():
    rng, images = np.random.default_rng(0), np.arange(200).repeat(5)
    covered = {"fraction": 0, "mean": 0, "median": 0, "per class": 0, "as if independent": 0}
    labels = np.repeat([0, 1, 2], [20, 60, 300])
    weights = 1 / np.bincount(labels)[labels]
    for _ in range(400):
        values = 10 + 2 * rng.normal(size=200)[images] + rng.normal(size=1000)
        for name, truth, found in (
            ("fraction", 0.5, intervals.fraction(values < 10, images)),
            ("mean", 10, intervals.mean(values, images, least=0)),
            ("median", 10, intervals.median(values, images)),
            ("per class", 0.5, intervals.weighted_fraction(rng.random(380) < 0.4 + 0.1 * labels, weights)),
            ("as if independent", 0.5, intervals.fraction(values < 10)),
        ):
            covered[name] += (found.low <= truth <= found.high) / 400
    assert covered.pop("as if independent") < 0.8
    assert all(0.92 < coverage < 0.98 for coverage in covered.values()), covered


def test_a_mean_of_separate_sets_is_surer_than_each():
    four = [intervals.Estimate(0.5, 0.4, 0.7)] * 4
    assert intervals.average(four, independent=True) == pytest.approx((0.5, 0.45, 0.6))
    assert intervals.average(four, independent=False) == pytest.approx(four[0])
