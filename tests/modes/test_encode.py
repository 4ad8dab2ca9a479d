import dataclasses
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import lit_jax
from lit_jax import index
from lit_jax.formats import model_folder
from lit_jax.inference import ImageEncoder
from lit_jax.models.two_tower import ExternalSpec
from lit_jax.modes import encode
from tests import toys
from tests.bucket import bucket  # noqa: F401


@pytest.fixture(scope="module")
def model(toy):
    return lit_jax.load(toy.model)


def run(toy, output, side="images", source=None, **changes):
    encode.run(toy.config(**changes), str(toy.model), str(source or toy.table), side, str(output))
    return output


def test_pictures_are_found_by_text_and_by_themselves(toy, model, tmp_path):
    names = [name for name, _ in toy.rows[::2]]
    expected = model.encode_images([toy.folder / name for name in names])
    table = pq.read_table(run(toy, tmp_path / "new/pictures.parquet")).to_pydict()
    assert table["id"] == table["filepath"] == names
    np.testing.assert_allclose(table["embedding"], expected, atol=1e-5)

    by_image, by_text = model.search([toy.folder / names[5], "red cat"], tmp_path / "new/pictures.parquet", k=3)
    assert by_image[0].id == names[5] and by_image[0].cosine == pytest.approx(1, abs=1e-5)
    best = np.argsort(-expected @ model.encode_texts("red cat")[0])[:3].tolist()
    assert [hit.filepath for hit in by_text] == [names[row] for row in best]
    assert [hit.id for hit in model.search("red cat", expected, k=3)[0]] == best


def test_captions_go_to_npy_in_chunks_and_to_a_bucket(toy, model, tmp_path, monkeypatch, bucket):  # noqa: F811
    monkeypatch.setattr(index, "CHUNK", 24)
    captions = [caption for _, caption in toy.rows]
    np.testing.assert_allclose(
        np.load(run(toy, tmp_path / "c.npy", "captions")), model.encode_texts(captions), atol=1e-5
    )
    assert pq.read_table(tmp_path / "c.ids.parquet")["caption"].to_pylist() == captions
    (hit,) = model.search(captions[41], run(toy, "gs://bucket/c.npy", "captions"), k=1)[0]
    assert (hit.filepath, hit.caption, hit.row) == (*toy.rows[41], 41)


def test_an_unreadable_picture_has_no_row_and_shifts_no_other(toy, model, tmp_path):
    copy = shutil.copytree(toy.folder / "classes", tmp_path / "classes")
    (copy / "red/dog.png").write_bytes(b"damaged")
    table = pq.read_table(run(toy, tmp_path / "a.parquet", source=shutil.copy(toy.table, tmp_path))).to_pydict()
    assert len(table["id"]) == 31 and "classes/red/dog.png" not in table["id"]
    np.testing.assert_allclose(table["embedding"], model.encode_images([tmp_path / i for i in table["id"]]), atol=1e-5)


def test_a_model_that_overflows_writes_no_file(toy, model, tmp_path):
    huge = {name: 1e30 * weight for name, weight in model.bundle.weights.items() if "kernel" in name}
    model.with_weights(huge).save(tmp_path / "model")
    for side in ("images", "captions"):
        with pytest.raises(lit_jax.InputError, match="not finite"):
            encode.run(toy.config(), str(tmp_path / "model"), str(toy.table), side, str(tmp_path / "a.npy"))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_store_spares_the_tower(toy, tmp_path, monkeypatch):
    first = np.load(run(toy, tmp_path / "first.npy", data__store=tmp_path / "store"))
    monkeypatch.delattr(ImageEncoder, "__call__")
    np.testing.assert_equal(np.load(run(toy, tmp_path / "second.npy", data__store=tmp_path / "store")), first)


@pytest.mark.parametrize("taken", ["a.npy", "a.ids.parquet"])
def test_nothing_is_overwritten(toy, tmp_path, taken):
    (tmp_path / taken).write_text("mine")
    with pytest.raises(lit_jax.InputError, match=f"{taken} exists"):
        run(toy, tmp_path / "a.npy")
    assert toys.contents(tmp_path) == {tmp_path / taken: b"mine"}


def test_an_index_of_other_weights_and_a_path_given_as_text_are_warned_of(toy, model, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(lit_jax.inference.log, "warning", lambda text, *values: warnings.append(text % values))
    pictures = run(toy, tmp_path / "a.parquet")
    model.search("a cat", pictures)
    assert not warnings
    lit_jax.Model(toys.model(seed=5), model.compute).search("cat.JPG", pictures)
    assert "other weights" in warnings[0] and "pathlib.Path" in warnings[1]


def test_a_table_needs_only_its_own_side_and_gives_the_ids(toy, model, tmp_path):
    paths = [toy.folder / f"classes/red/{thing}.png" for thing in ("cat", "dog")]
    (tmp_path / "pictures.csv").write_text(f"sku;image\n007;{paths[0]}\n=1+1;{paths[1]}\n")
    (tmp_path / "texts.csv").write_text("sku,text\n007,red cat\nNA,a dog\n")
    pictures = run(toy, tmp_path / "pictures.npy", "images", tmp_path / "pictures.csv", data__id_column="sku")
    texts = run(toy, tmp_path / "texts.parquet", "captions", tmp_path / "texts.csv", data__id_column="sku")
    assert [hits[0].id for hits in model.search(paths, pictures)] == ["007", "=1+1"]
    assert [hits[0].id for hits in model.search(["a dog", "red cat"], texts)] == ["NA", "007"]


def test_a_plain_folder_of_pictures(toy, tmp_path):
    table = pq.read_table(run(toy, tmp_path / "a.parquet", source=toy.folder / "classes"))
    assert table["id"].to_pylist() == sorted(name.removeprefix("classes/") for name, _ in toy.rows[::2])


def test_embeddings_computed_elsewhere_stand_in_for_pictures(toy, tmp_path):
    whole = toys.model()
    spec = dataclasses.replace(whole.spec, image=ExternalSpec(16))
    weights = {name: weight for name, weight in whole.weights.items() if not name.startswith("image.")}
    model_folder.write(dataclasses.replace(whole, spec=spec, weights=weights), tmp_path / "model")
    features = np.random.default_rng(0).normal(size=(3, 16))
    np.save(tmp_path / "own.npy", features)
    (tmp_path / "own.csv").write_text("caption\ncat\ndog\nhat\n")
    encode.run(toy.config(), str(tmp_path / "model"), str(tmp_path / "own.npy"), "images", str(tmp_path / "out.npy"))

    model, unit = lit_jax.load(tmp_path / "model"), features / np.linalg.norm(features, axis=1, keepdims=True)
    for found in (np.load(tmp_path / "out.npy"), model.encode_images(features)):
        np.testing.assert_allclose(found, unit, atol=1e-6)
    assert model.search(features[2], tmp_path / "out.npy")[0][0].row == 2
    for wrong in (toys.picture(0), "photo.jpg", features[:, :5], features * np.nan):
        with pytest.raises(lit_jax.InputError, match=r"floats \[n, 16\]"):
            model.encode_images(wrong)
    with pytest.raises(lit_jax.InputError, match="has embeddings of width 16, but this model reads pictures"):
        run(toy, tmp_path / "other.npy", source=tmp_path / "own.npy")


@pytest.mark.heavy
def test_the_manual_s_examples_run_and_faiss_agrees(toy, tmp_path, monkeypatch):
    shutil.copytree(toy.model, tmp_path / "runs/mine/model")
    toys.picture(0).save(tmp_path / "photo.jpg")
    run(toy, tmp_path / "photos.parquet")
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (toys.ROOT / "docs/search.md").read_text(), re.DOTALL)
    exec("\n".join(examples), found := {})
    assert found["ids"] == [hit.id for hit in found["by_text"]] and len(found["ids"]) == 5
