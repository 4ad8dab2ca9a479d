import json

import numpy as np
import pytest

import lit_jax
from lit_jax.evaluation import hub_reference, metrics
from lit_jax.evaluation.run import open_alone
from lit_jax.main import main
from lit_jax.training import run
from tests import toys
from tests.evaluation.test_metrics import embedded


def dense_recalls(images, texts, image, reference_images, reference_texts):
    images, texts, found = images.astype(np.float64), texts.astype(np.float64), {}
    right = image[:, None] == np.arange(len(images))
    for way, queries, items, reference, nearest, hits in [
        ("text_to_image", texts, images, reference_texts, 16, right),
        ("image_to_text", images, texts, reference_images, 8, right.T),
    ]:
        scores = queries @ items.T - 0.6 * np.sort(items @ reference.T, axis=1)[:, -nearest:].mean(axis=1)
        ranked = np.take_along_axis(hits, np.argsort(-scores), axis=1)
        found |= {f"hub_corrected_{way}_r{k}": ranked[:, :k].any(axis=1).mean() for k in (1, 5, 10)}
    return found


def test_corrected_recall_is_the_dense_formula():
    rng, image = np.random.default_rng(0), np.arange(100).repeat(2)
    images = rng.normal(0.5, size=(200, 8))
    texts = images.repeat(2, axis=0) + rng.normal(0, 0.7, (400, 8))
    images, texts = ((x / np.linalg.norm(x, axis=1, keepdims=True)).astype(np.float32) for x in (images, texts))
    pairs = embedded(images[:100], texts[:200], image)
    found = metrics.hub_corrected(pairs, images[100:], texts[200:], toys.mesh(1))
    wanted = dense_recalls(images[:100], texts[:200], image, images[100:], texts[200:])
    assert found.scores == pytest.approx(wanted)


def test_evaluation_gives_it_beside_plain_recall_from_pairs_that_are_not_scored(toy, tmp_path):
    held_out, rest, model = toy.rows[:24], toy.rows[24:], lit_jax.load(toy.model)
    (tmp_path / "val.csv").write_text("image,text\n" + "".join(f"{toy.folder / x},{text}\n" for x, text in held_out))
    fields = [f"--config.data.eval={tmp_path}/val.csv", f"--config.eval.hub_reference={toy.table}"]
    flags = ["--mode=eval", f"--model={toy.model}", f"--workdir={tmp_path}", "--config.data.store_dtype=float32"]
    assert main([*flags, *fields]) == 0
    results = json.loads((tmp_path / "results.json").read_text())

    def embed(rows):
        return model.encode_images([toy.folder / x for x, _ in rows[::2]]), model.encode_texts(x for _, x in rows)

    corrected = dense_recalls(*embed(held_out), np.arange(12).repeat(2), *embed(rest))
    plain = lit_jax.evaluate(model, pairs=tmp_path / "val.csv").scores
    assert results["scores"] == pytest.approx(plain | corrected, rel=1e-4)
    assert results["tasks"]["retrieval"]["hub_reference"] == {"source": str(toy.table), "pictures": 20, "captions": 40}
    assert "hub-corrected text to image R@1" in (tmp_path / "report.html").read_text()


def test_the_sample_is_bounded_and_the_same_under_any_seed(toy, monkeypatch):
    monkeypatch.setattr(hub_reference, "MOST_IMAGES", 5)
    monkeypatch.setattr(hub_reference, "MOST_CAPTIONS", 7)
    one, other = (hub_reference.for_index(str(toy.table), toy.config(seed=n).data, "text") for n in (1, 2))
    assert (len(one.chosen), len(one.captions)) == (5, 7) and one.chosen.max() > 5
    assert one.captions == other.captions and one.chosen.tolist() == other.chosen.tolist()


def test_a_reference_that_cannot_serve_is_refused(toy):
    for fields, words in [({"data.eval": toy.table}, "only images that are scored"), ({}, "corrects retrieval")]:
        config = toy.config(eval__hub_reference=toy.table, **fields)
        with pytest.raises(lit_jax.InputError, match=words):
            open_alone(config.data, config.eval)


def test_a_run_scores_it_without_its_held_out_pairs(toy, tmp_path, caplog):
    config = toy.config(steps=2, data__eval_share=0.25, eval__hub_reference=toy.table)
    results = run.train(config, tmp_path, toys.mesh(1))
    record = results["tasks"]["retrieval"]
    assert "trained on too" not in caplog.text
    assert record["pictures"] + record["hub_reference"]["pictures"] == 32
    for scores in (results["scores"], results["scores_before"]):
        assert {"text_to_image_r1", "hub_corrected_text_to_image_r1"} <= scores.keys()
