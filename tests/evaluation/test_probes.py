import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

from lit_jax.evaluation import probes
from tests import toys


def features(count, width=16, classes=4, noise=2.0):
    rng, labels = np.random.default_rng(count), np.arange(count) % classes
    centres = np.random.default_rng(0).normal(size=(classes, width))
    return (3 + centres[labels] + noise * rng.normal(size=(count, width))).astype(np.float32), labels


@pytest.mark.parametrize("count", [8, 103])  # fewer rows than columns, and more
def test_ridge_equals_scikit_learn(count):
    (x, y), (test, answers) = features(count), features(100)

    def prepared(rows):
        wide = x.astype(np.float64)
        return np.column_stack([(rows - wide.mean(0)) / (wide.std(0) + 1e-5), np.full(len(rows), 100)])

    wanted = Ridge(1024, fit_intercept=False).fit(prepared(x), 2 * np.eye(4)[y] - 1).predict(prepared(test))
    fitted = probes.ridge(x, y, 4)
    np.testing.assert_allclose(test @ fitted.weights + fitted.bias, wanted, atol=1e-8)
    np.testing.assert_array_equal(fitted.hits(test, answers, toys.mesh(1)), wanted.argmax(1) == answers)


@pytest.mark.parametrize(("l2", "devices"), [(0.1, 1), (30, 1), (30, 8)])
def test_the_linear_probe_equals_scikit_learn(l2, devices):
    (x, y), (test, answers) = features(103), features(100)
    wanted = LogisticRegression(C=1 / l2, tol=1e-10, max_iter=10_000).fit(x.astype(np.float64), y)
    fitted = probes.logistic(x, y, 4, l2, toys.mesh(devices))
    np.testing.assert_allclose(fitted.weights, wanted.coef_.T, atol=0.01 * np.abs(wanted.coef_).max())
    np.testing.assert_array_equal(fitted.hits(test, answers, toys.mesh(1)), wanted.predict(test) == answers)


def test_the_search_finds_any_peak_in_fifteen_fits(monkeypatch):
    class Fitted:
        def __init__(self, x, y, classes, l2, mesh):
            self.l2 = l2
            tried.append(len(x))

        def hits(self, x, y, mesh):
            return np.array([1000 - round(8 * abs(np.log10(self.l2) - peak))])

    monkeypatch.setattr(probes, "logistic", Fitted)
    for peak in np.arange(-48, 49) / 8:
        tried = []
        assert probes.choose_l2(*features(100), 4) == pytest.approx(10**peak)
        assert len(tried) <= 15 and set(tried) == {80}


def test_each_seed_draws_other_images_and_as_many_of_each_class():
    labels = np.random.default_rng(0).integers(5, size=200)
    first, second = (probes.places_in_class(labels, seed) < 3 for seed in (0, 1))
    assert np.bincount(labels[first]).tolist() == [3] * 5 and (first != second).any()
