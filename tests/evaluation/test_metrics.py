import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score, top_k_accuracy_score

from lit_jax import losses
from lit_jax.evaluation import metrics, scores
from lit_jax.evaluation.metrics import EmbeddedPairs, Logits
from tests import toys


def unit(rng, *shape):
    x = rng.normal(size=shape).astype(np.float32)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def recalls(embedded):
    return {name: found.value for name, found in metrics.retrieval(embedded, mesh=toys.mesh(1))[0].items()}


def zero_shot(images, labels, classes, names=None, image=None):
    names, image = names or list(map(str, range(len(classes)))), np.arange(len(images)) if image is None else image
    found, _ = metrics.zero_shot(images, image, labels, classes, names, toys.mesh(1))
    return {name.removeprefix("zero_shot_"): estimate.value for name, estimate in found.items()}


def test_retrieval_on_a_case_worked_by_hand():
    texts = np.array([[0.9, 0.1, 0, 0], [0.2, 0.8, 0, 0], [0.3, 0.7, 0, 0]], np.float32)
    found = recalls(EmbeddedPairs(np.eye(2, 4, dtype=np.float32), np.arange(2), texts, np.array([0, 0, 1])))
    names = ("r1", "r5", "mean_rank", "median_rank")
    assert [found[f"text_to_image_{name}"] for name in names] == [2 / 3, 1, 4 / 3, 1]
    assert [found[f"image_to_text_{name}"] for name in names] == [1 / 2, 1, 3 / 2, 3 / 2]


@pytest.mark.parametrize(("devices", "backend"), [(1, "cpu"), (8, "cpu"), (8, "tpu")])
def test_ranks_in_chunks_equal_those_of_a_dense_sort(monkeypatch, devices, backend):
    ranker = metrics._ranker  # accelerators take all rows at once, and that program runs here too
    monkeypatch.setattr(metrics, "_ranker", lambda mesh, row_by_row: ranker(mesh, backend == "cpu"))
    monkeypatch.setattr(metrics, "_SCORES_AT_ONCE", 5 * 128)
    for seed in range(5):
        rng = np.random.default_rng(seed)
        queries, gallery = unit(rng, rng.integers(1, 104), 4), unit(rng, rng.integers(20, 128), 4)
        gallery_labels = rng.integers(15, size=len(gallery))
        labels = rng.choice(gallery_labels, len(queries))
        order = np.argsort(-queries.astype(np.float64) @ gallery.T)
        right = gallery_labels[order] == labels[:, None]
        found = metrics.rank(queries, labels, gallery, gallery_labels, mesh=toys.mesh(devices))
        np.testing.assert_array_equal(found.rank, 1 + right.argmax(axis=1))
        np.testing.assert_array_equal(found.rival, order[np.arange(len(order)), right.argmin(axis=1)])


def test_zero_shot_equals_scikit_learn():
    rng = np.random.default_rng(0)
    classes, labels = unit(rng, 12, 4), np.append(np.arange(12), rng.geometric(0.3, 91) % 12)
    images = classes[labels] + unit(rng, 103, 4)
    wanted = {f"top{k}": top_k_accuracy_score(labels, images @ classes.T, k=k) for k in (1, 5)}
    wanted["mean_per_class"] = balanced_accuracy_score(labels, (images @ classes.T).argmax(axis=1))
    assert zero_shot(images, labels, classes) == pytest.approx(wanted)


def test_constant_embeddings_score_no_better_than_chance_and_nan_is_refused():
    same, labels = np.ones((20, 4), np.float32), np.arange(20)
    found = recalls(EmbeddedPairs(same, labels, same, labels))
    assert all(value == (0 if scores.is_share(name) else 20) for name, value in found.items())
    assert not any(zero_shot(same, labels * 0, same).values())
    with pytest.raises(ValueError, match="not finite"):
        metrics.rank(same * np.nan, labels, same, labels)


def test_classes_of_one_name_stay_separate_and_score_as_under_argmax():
    classes, labels = np.eye(4, dtype=np.float32)[[0, 1, 1, 2]], np.arange(4)
    found = zero_shot(classes, labels, classes, ["tench", "missile", "missile", "pier"])
    assert found["top1"] == np.mean((classes @ classes.T).argmax(axis=1) == labels) == 3 / 4
    assert found["top5"] == 1


def test_any_of_several_right_classes_counts_once():
    classes = np.eye(4, dtype=np.float32)[[0, 1, 1, 2]]
    images, image, label = classes[[0, 0, 1]], np.array([0, 0, 1, 2, 2]), np.array([3, 0, 3, 1, 2])
    assert zero_shot(images, label, classes, list("abbc"), image) == {"top1": 2 / 3, "top5": 1}


@pytest.mark.parametrize("bias", [None, -3.0])
def test_the_validation_loss_is_the_training_loss_of_one_batch(bias):
    rng, logits = np.random.default_rng(0), Logits(7.0, bias)
    images, texts, groups = unit(rng, 30, 4), unit(rng, 30, 4), rng.integers(12, size=30)
    embedded = EmbeddedPairs(images, groups, texts, np.arange(30))
    if bias is None:
        wanted = losses.softmax_loss(images, texts, 7.0, groups=groups)
    else:
        wanted = losses.sigmoid_loss(images, texts, 7.0, bias, groups=groups)
    found = metrics.retrieval(embedded, logits, toys.mesh(1))[0]["validation_loss"]
    assert found.value == pytest.approx(float(wanted), rel=1e-5)


def test_auroc_with_ties_equals_scikit_learn():
    rng = np.random.default_rng(0)
    positive = rng.random(200) < 0.3
    values = np.round(positive + rng.normal(size=200))
    assert metrics.auroc(values, positive) == pytest.approx(roc_auc_score(positive, values))


def test_names_say_how_to_show_a_score():
    names = ["text_to_image_r10", "image_to_text_mean_rank", "imagenet_r/zero_shot_top1", "few_shot_5"]
    shown = ["text to image R@10", "image to text mean rank", "imagenet_r: zero-shot top-1", "5-shot"]
    assert list(map(scores.label, names)) == shown
    assert [scores.show(name, 0.5) for name in [*names[:2], "validation_loss"]] == ["50.0", "0.5", "0.500"]


LARGE = """
import time
import numpy as np
from lit_jax.evaluation.metrics import EmbeddedPairs, Logits, retrieval

images, rows = np.random.default_rng(0).standard_normal((100_000, 128), np.float32), np.arange(100_000)
images /= np.linalg.norm(images, axis=1, keepdims=True)
texts = images.copy()
texts[::4] *= -1
embedded = EmbeddedPairs(images, rows, texts, rows)
found, _ = retrieval(embedded, Logits(10.0))
assert found["text_to_image_r10"].value == found["image_to_text_r1"].value == 0.75
print(time.process_time(), next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_hundred_thousand_by_a_hundred_thousand_fit_in_two_gibibytes():
    output = subprocess.check_output([sys.executable, "-c", LARGE], cwd=toys.ROOT, text=True)
    print("CPU seconds, and peak KiB:", output)
    assert int(output.split()[-1]) < 2 << 20
