import numpy as np
import pytest
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score

from input_pipeline import near_copies


def shots(products, each, width, seed=0, noise=0.1):
    """Embeddings that share a large part, as real ones do, and which product each is of."""
    rng = np.random.default_rng(seed)
    product = rng.permutation(np.arange(products).repeat(each))
    return 10 + rng.normal(size=(products, width))[product] + noise * rng.normal(size=(len(product), width)), product


def find(embeddings, threshold=0.9):
    return near_copies.find(embeddings.__getitem__, np.arange(len(embeddings)), len(embeddings), threshold)


@pytest.mark.parametrize("seed", range(3))
def test_tiles_give_the_clusters_of_single_linkage(seed, monkeypatch):
    monkeypatch.setattr(near_copies, "TILE", 7)
    embeddings, _ = shots(40, 4, 12, seed, noise=0.35)

    def dense(threshold):
        linkage = AgglomerativeClustering(None, metric="cosine", linkage="single", distance_threshold=1 - threshold)
        label = linkage.fit_predict(embeddings - embeddings.mean(axis=0))
        return label[:, None] == label

    label = find(embeddings).label
    together = label[:, None] == label
    assert 40 < len(set(label)) < 150
    assert (dense(0.9) <= together).all() and (together <= dense(0.9 - 2 * near_copies.ROUNDING)).all()


def test_random_trees_and_a_projection_find_the_copies_in_a_large_wide_set(monkeypatch):
    for name, value in {"TILE": 32, "MOST_EXACT": 100, "MOST_WIDTH": 64}.items():
        monkeypatch.setattr(near_copies, name, value)
    embeddings, product = shots(500, 2, 100)
    assert adjusted_rand_score(product, find(embeddings).label) == 1


def test_a_long_chain_does_not_swallow_the_set_and_its_closest_links_hold():
    angle = np.linspace(0, 2 * np.pi, 100, endpoint=False).repeat(2)[:, None] * np.arange(1, 11)
    found = find(np.hstack([np.cos(angle), np.sin(angle)]))  # a closed curve, whose neighbours have a cosine of 0.93
    assert np.bincount(found.label).max() <= 20 and (found.label[::2] == found.label[1::2]).all()
    assert len(found.cut) >= 9 and (found.label[found.cut[:, 0]] != found.label[found.cut[:, 1]]).all()


def test_images_that_are_close_by_chance_are_no_near_copies():
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(600, 6))
    embeddings[:50] = embeddings[50:100] + 0.01 * rng.normal(size=(50, 6))
    unit = embeddings[100:] / np.linalg.norm(embeddings[100:], axis=1, keepdims=True)
    assert (np.sort(unit @ unit.T)[:, -2] > 0.9).mean() > 0.5
    label = find(embeddings).label
    assert (label[:50] == label[50:100]).all() and len(set(label)) > 540
    found = near_copies.among(embeddings[50:200], np.delete(embeddings, range(50, 200), axis=0), 0.9)
    assert found[:50].all() and found[50:].sum() <= 3


def test_images_without_an_embedding_stay_alone():
    embeddings = np.eye(4)[[0, 0, 1, 2, 0, 3]]
    label = near_copies.find(embeddings.__getitem__, np.array([1, 2, 3, 4, 5]), 7, 1.0).label
    assert label[1] == label[4] and len(set(label)) == 6
    assert near_copies.find(embeddings.__getitem__, np.zeros(0, int), 2, 0.9).label.tolist() == [0, 1]
