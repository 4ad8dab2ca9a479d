"""Scores with 95% confidence intervals, which cover the sampling of the test images.

Captions of one image succeed and fail together, so they are not independent trials: values come in `clusters`, and
the variance is that of the clusters' totals. The gallery and the model are taken as fixed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

Values = Shaped[np.ndarray, " n"]
Clusters = Int[np.ndarray, " n"]

_Z = 1.959963984540054


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def share(hits: Values, clusters: Clusters | None = None) -> Estimate:
    """The share of hits, with Wilson's interval at the number of independent trials that has the same variance."""
    value = float(np.mean(hits, dtype=np.float64))
    if clusters is None:
        return _wilson(value, len(hits))
    variance = _variance(hits, clusters)
    trials = value * (1 - value) / variance if variance > 1e-20 else len(np.unique(clusters))
    return _wilson(value, min(trials, len(hits)))


def share_per_class(hits: Values, labels: Int[np.ndarray, " n"]) -> Estimate:
    """The mean share over the classes that have images, with Wilson's interval at Kish's effective sample size."""
    _, place, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return _wilson(float(np.mean(np.bincount(place, hits) / sizes)), len(sizes) ** 2 / np.sum(1 / sizes))


def mean(values: Values, clusters: Clusters, least: float) -> Estimate:
    value, reach = float(np.mean(values, dtype=np.float64)), _Z * _variance(values, clusters) ** 0.5
    return Estimate(value, max(least, value - reach), value + reach)


def median(values: Values, clusters: Clusters) -> Estimate:
    """The median, with Woodruff's interval: that of the share below the median, read back through the quantiles."""
    value = float(np.median(values))
    reach = _Z * max(_variance(values <= value, clusters), 0.25 / len(values)) ** 0.5
    low = np.quantile(values, max(0, 0.5 - reach), method="lower")
    return Estimate(value, float(low), float(np.quantile(values, min(1, 0.5 + reach), method="higher")))


def average(estimates: Sequence[Estimate], independent: bool) -> Estimate:
    """The mean of several estimates. Their errors add in squares if they are `independent`, and otherwise in full."""
    values, lows, highs = np.array(estimates).T
    below, above = (np.linalg.norm(gap, 2 if independent else 1) / len(gap) for gap in (values - lows, highs - values))
    return Estimate(float(values.mean()), float(values.mean() - below), float(values.mean() + above))


def _variance(values: Values, clusters: Clusters) -> float:
    """The cluster-robust variance of the mean."""
    totals = np.bincount(clusters, values - np.mean(values, dtype=np.float64))
    return float(totals @ totals) / len(values) ** 2


def _wilson(value: float, trials: float) -> Estimate:
    pull = _Z**2 / trials
    centre, reach = value + pull / 2, (pull * value * (1 - value) + pull**2 / 4) ** 0.5
    low, high = (float(np.clip((centre + side * reach) / (1 + pull), 0, 1)) for side in (-1, 1))
    return Estimate(value, min(low, value), max(high, value))
