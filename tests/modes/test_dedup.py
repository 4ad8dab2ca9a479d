import csv

import numpy as np
import pytest

from input_pipeline.embeddings.store import Provenance, Store
from input_pipeline.errors import InputError
from lit_jax.modes import dedup
from lit_jax.training.data import open_data
from tests import markup, toys


class Numbered:
    def __init__(self, first, count):
        self.identities = np.arange(first, first + count, dtype=np.uint64).repeat(2).reshape(-1, 2)


def test_tiles_find_what_a_dense_product_does(tmp_path, monkeypatch):
    monkeypatch.setattr(dedup, "TILE", 8)
    features = np.random.default_rng(0).normal(size=(45, 6)).astype(np.float32)
    stored = np.setdiff1d(np.arange(45), [3, 22])  # two are unreadable
    store = Store(tmp_path, Provenance("", {}, {}, 6, "float32"))
    store.append(Numbered(0, 45).identities[stored], features[stored])
    store.refresh()
    sources = [(Numbered(20, 10), np.arange(10)), (Numbered(30, 15), np.arange(11))]
    found = dedup.find_nearest(store, Numbered(0, 20), np.arange(18), sources)

    unit = features / np.linalg.norm(features.astype(np.float64), axis=1, keepdims=True)
    candidates = np.setdiff1d(np.arange(20, 41), 22)
    dense = unit[found.image] @ unit[candidates].T
    assert sorted(found.image) == [picture for picture in range(18) if picture != 3]
    np.testing.assert_equal(20 + 10 * found.source + found.twin, candidates[dense.argmax(axis=1)])
    np.testing.assert_allclose(found.cosine, dense.max(axis=1), atol=1e-6)
    assert (np.diff(found.cosine) <= 0).all()


def test_copies_are_listed_and_shown_and_an_earlier_list_is_kept(toy, tmp_path):
    names = {"<b>copy.png": 1, "again.bmp": 7, **{f"other{seed}.png": seed for seed in range(100, 104)}}
    for name, seed in names.items():
        toys.picture(seed).save(tmp_path / name)
    (tmp_path / "train.csv").write_text("filepath,caption\n" + "".join(f"{name},a cat\n" for name in names))
    fields = {"data__train": tmp_path / "train.csv", "data__eval": toy.table, "dedup__threshold": 1}
    table = tmp_path / "run/duplicates.csv"

    dedup.run(toy.config(**fields, locking="UU", augment__flip=True), tmp_path / "run")
    first = table.read_bytes()
    rows = list(csv.DictReader(first.decode("utf-8-sig").splitlines()))
    twins = {row["filepath"]: row["eval_filepath"] for row in rows}
    assert twins == {"<b>copy.png": "classes/red/dog.png", "again.bmp": "classes/red/lamp.png"}
    page = markup.Page(tmp_path / "run/duplicates.html")
    assert page.is_inert() and "<b>copy.png" in page.texts and len(page.all("img")) == 12
    assert [str(toy.table), "32", "2"] in page.rows
    kept = open_data(toy.config(**fields, data__exclude=table)).train
    assert {kept.pictures.name(picture) for picture in kept.picture} == names.keys() - twins.keys()

    dedup.run(toy.config(**fields | {"dedup__threshold": 0.01}, data__exclude=table), tmp_path / "run")
    assert len(table.read_bytes().splitlines()) == 7 and (tmp_path / "run/duplicates.1.csv").read_bytes() == first


def test_a_probe_s_training_images_are_not_evaluation_images(toy, tmp_path):
    for seed, colour in enumerate(toys.COLOURS, 200):
        (tmp_path / "test" / colour).mkdir(parents=True)
        toys.picture(seed).save(tmp_path / "test" / colour / "new.png")
    probes = {"eval__probe_train": toy.folder / "classes", "eval__few_shot": (1,), "dedup__threshold": 1}
    dedup.run(toy.config(data__zero_shot=tmp_path / "test", **probes), tmp_path / "run")
    assert len((tmp_path / "run/duplicates.csv").read_text().splitlines()) == 1
    assert "None reaches the threshold." in markup.Page(tmp_path / "run/duplicates.html").texts


def test_without_evaluation_images_nothing_is_made(toy, tmp_path):
    with pytest.raises(InputError, match="needs evaluation images"):
        dedup.run(toy.config(), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_embeddings_computed_elsewhere_are_compared_as_they_are(toy, tmp_path):
    for name, rows in {"train": [0, 1, 2], "val": [3, 1]}.items():
        np.save(tmp_path / f"{name}.npy", np.eye(4)[rows])
        (tmp_path / f"{name}.csv").write_text("filepath,caption\n" + "".join(f"{name}{row},cat\n" for row in rows))
    dedup.run(toy.config(data__train=tmp_path / "train.npy", data__eval=tmp_path / "val.npy"), tmp_path / "run")
    (row,) = (tmp_path / "run/duplicates.csv").read_text().splitlines()[1:]
    assert row.startswith("train1,val1,") and "train1" in markup.Page(tmp_path / "run/duplicates.html").texts
