"""What a release wrote opens in every later one. The files in released/ are never regenerated: add new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lit_jax
from lit_jax.inference import stores
from lit_jax.training import run
from tests import toys

RELEASED = sorted((Path(__file__).parent / "released").iterdir())
released = pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@released
def test_a_released_model_and_its_encoded_files_open_whole(folder):
    wanted, model = expected(folder), lit_jax.load(folder / "model")
    np.testing.assert_allclose(model.encode_texts("a red cat")[0], wanted["text"], atol=1e-5)
    np.testing.assert_allclose(model.encode_images(toys.picture(0))[0], wanted["image"], atol=1e-5)

    for name, query, caption in ("images.parquet", toys.picture(0), None), ("captions.npy", "a red cat", "a red cat"):
        [hits] = model.search(query, folder / "encoded" / name)
        assert (hits[0].id, hits[0].row, hits[0].filepath, hits[0].caption) == ("0.png", 0, "0.png", caption)
        assert hits[0].cosine == pytest.approx(1, abs=1e-5)
        assert sorted(hit.id for hit in hits) == ["0.png", "1.png", "2.png"]


@released
def test_a_released_store_opens_whole_and_can_be_extended(tmp_path, folder):
    wanted, model = expected(folder), lit_jax.load(folder / "model")
    store = stores.image_store(shutil.copytree(folder / "store", tmp_path / "store"), model.bundle.image, "float16")
    before, ids = store.read(np.arange(len(store))), np.array([wanted["identity"], [1, 2]], np.uint64)
    store.append(ids[1:], np.ones((1, before.shape[1])))
    store.refresh()
    old, new = store.read(store.find(ids))
    np.testing.assert_allclose(model.project("image", old[None])[0], wanted["image"], atol=1e-3)
    np.testing.assert_array_equal(store.read(np.arange(len(before))), before)
    assert (new == 1).all()


@released
def test_a_released_run_resumes(toy, tmp_path, folder):
    """The folder holds the checkpoint of step 3 of 6."""
    wanted, workdir = expected(folder), shutil.copytree(folder, tmp_path / "run")
    config = toy.config(image__init=folder / "model", text__init=folder / "model", **wanted["config"])
    assert run.train(config, workdir, toys.mesh(1))["loss"] == pytest.approx(wanted["last_loss"], rel=1e-3)
    assert (workdir / "metrics.jsonl").read_text().startswith((folder / "metrics.jsonl").read_text())


def test_an_encoded_file_of_format_2_keeps_its_columns_and_hub_biases():
    folder = Path(__file__).parent / "released/v2"
    model, index = lit_jax.load(folder / "model"), lit_jax.open_index(folder / "encoded/format_2.parquet")
    [hits] = model.search(toys.picture(0), index, filter="price<20")
    assert [(hit.id, hit.columns) for hit in hits] == [("007", {"price": "9.5"}), ("009", {"price": "15"})]
    reference = model.encode_texts(["a red cat", "a blue dog", "a green boat"])
    for hit in model.search("a cat", index, hub_correction=True)[0]:
        bias = 0.6 * (model.encode_images(toys.picture(hit.row)) @ reference.T).mean()
        assert hit.score == pytest.approx(hit.cosine - bias, abs=1e-5)
