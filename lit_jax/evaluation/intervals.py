"""Scores with 95% confidence intervals, which cover the sampling of the test images.

Captions of one image succeed and fail together, so they are not independent trials: values come in `clusters`, and
the variance is that of the clusters' totals. The gallery and the model are taken as fixed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float, Shaped

Values = Shaped[np.ndarray, " n"]
Clusters = Shaped[np.ndarray, " n"]
Weights = Float[np.ndarray, " n"]

_Z = 1.959963984540054


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def fraction(hits: Values, clusters: Clusters | None = None) -> Estimate:
    """The fraction of hits, with Wilson's interval at the number of independent trials that has the same variance."""
    value = float(np.mean(hits, dtype=np.float64))
    if clusters is None:
        return _wilson(value, len(hits))
    variance = _variance(hits, clusters)
    if variance > 1e-20:
        trials = value * (1 - value) / variance
    else:
        trials = len(np.unique(clusters))
    return _wilson(value, min(trials, len(hits)))


def weighted_fraction(hits: Values, weights: Weights) -> Estimate:
    """The weighted fraction of independent hits, with Wilson's interval at Kish's effective sample size."""
    value = float(np.average(hits, weights=weights))
    return _wilson(value, float(weights.sum() ** 2 / (weights @ weights)))


def mean(values: Values, clusters: Clusters, least: float) -> Estimate:
    """The mean, with the normal interval. It reaches no lower than `least`."""
    value = float(np.mean(values, dtype=np.float64))
    reach = _Z * _variance(values, clusters) ** 0.5
    return Estimate(value, max(least, value - reach), value + reach)


def median(values: Values, clusters: Clusters) -> Estimate:
    """The median, with Woodruff's interval: that of the fraction below the median, read back through the quantiles."""
    value = float(np.median(values))
    reach = _Z * max(_variance(values <= value, clusters), 0.25 / len(values)) ** 0.5
    low = np.quantile(values, max(0, 0.5 - reach), method="lower")
    high = np.quantile(values, min(1, 0.5 + reach), method="higher")
    return Estimate(value, float(low), float(high))


def difference(differences: Values, clusters: Clusters, weights: Weights, of_fractions: bool) -> Estimate:
    """The mean of paired differences, with Student's interval over two or more clusters."""
    value = float(np.average(differences, weights=weights))
    count = len(np.unique(clusters))
    variance = _variance(differences, clusters, weights) * count / (count - 1)
    if of_fractions:
        # Two models may agree on a small set by luck. So half a win and half a loss are added, after Agresti and Min.
        variance += 1 / len(differences) ** 2
    reach = float(scipy.special.stdtrit(count - 1, 0.975)) * variance**0.5
    if of_fractions:
        return Estimate(value, max(-1.0, value - reach), min(1.0, value + reach))
    return Estimate(value, value - reach, value + reach)


def average(estimates: Sequence[Estimate], independent: bool) -> Estimate:
    """The mean of several estimates. Their errors add in squares if they are `independent`, and otherwise in full."""
    values, lows, highs = np.array(estimates).T
    order = 2 if independent else 1
    below = np.linalg.norm(values - lows, order) / len(values)
    above = np.linalg.norm(highs - values, order) / len(values)
    return Estimate(float(values.mean()), float(values.mean() - below), float(values.mean() + above))


def _variance(values: Values, clusters: Clusters, weights: Weights | None = None) -> float:
    """The cluster-robust variance of the mean."""
    if weights is None:
        weights = np.ones(len(values))
    _, cluster = np.unique(clusters, return_inverse=True)
    totals = np.bincount(cluster, weights * (values - np.average(values, weights=weights)))
    return float(totals @ totals / weights.sum() ** 2)


def _wilson(value: float, trials: float) -> Estimate:
    pull = _Z**2 / trials
    centre = (value + pull / 2) / (1 + pull)
    reach = (pull * value * (1 - value) + pull**2 / 4) ** 0.5 / (1 + pull)
    return Estimate(value, min(value, max(0.0, centre - reach)), max(value, min(1.0, centre + reach)))
