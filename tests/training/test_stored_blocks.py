"""Training a tower's last blocks from the stored output of its first ones gives what running all of it gives."""

import dataclasses
import json

import numpy as np
import pytest

from input_pipeline.embeddings import store
from input_pipeline.errors import InputError
from lit_jax import formats
from lit_jax.features import Live, StoredBlocks
from lit_jax.formats import model_folder
from lit_jax.inference import encoders
from lit_jax.models import two_tower
from lit_jax.training import build, run
from lit_jax.workdir import Workdir
from tests import toys
from tests.training.steps import Setup, assert_close

SIGLIP = {"pooling": "attention", "class_token": False}


def pretrained(folder, depth=2, image=None, encoder=None):
    """Writes the toy model with other towers, and returns the fields that start from it."""
    model = toys.model()
    transformer = dataclasses.replace(model.spec.image.encoder, depth=depth, **(encoder or {}))
    tower = dataclasses.replace(model.spec.image, encoder=transformer, **(image or {}))
    spec = dataclasses.replace(model.spec, image=tower)
    rng = np.random.default_rng(0)
    weights = {
        name: np.asarray(rng.normal(name.endswith("scale"), 0.2, like.shape), np.float32)
        for name, like in two_tower.shapes(spec).items()
    }
    model_folder.write(dataclasses.replace(model, spec=spec, weights=weights), folder / "start")
    return {"image.init": folder / "start", "text.init": folder / "start", "data.store_dtype": "float32"}


def image_features(setup, source, weights):
    images = setup.sampler.pairs.pictures
    batches = source.read(setup.model(weights).image_encoder, images, np.arange(len(images)))
    return np.concatenate([features for _, features, _ in batches])


@pytest.mark.parametrize(
    ("tower", "changes", "layout"),
    [
        ({"image": SIGLIP}, {"image.trained_blocks": 0}, {}),
        ({"encoder": {"input_norm": True}}, {"image.trained_blocks": 0}, {}),
        (
            {"depth": 6, "image": {"registers": 2}, "encoder": {"rotary_base": 100.0}},
            {"image.trained_blocks": 3},
            {"fsdp": 2, "microbatch_size": 2, "scan_layers": True, "remat": True},
        ),
        (
            {"depth": 4, "image": SIGLIP},
            {"image.trained_blocks": 1, "image.feature_blocks": (1, 3), "image.head": "linear", "image.lora_rank": 2},
            {"fsdp": 4},
        ),
    ],
    ids=["attention pool", "class token", "sharded blocks", "intermediate features and LoRA"],
)
def test_gradients_and_features_equal_those_of_the_whole_tower(toy, tmp_path, tower, changes, layout):
    fields = pretrained(tmp_path, **tower) | changes | {"locking": "UL"}
    live = Setup(toy.config(**fields))
    stored = Setup(toy.config(**fields, **layout), 4, tmp_path / "run")
    assert isinstance(live.features.image, Live)
    assert isinstance(stored.features.image, StoredBlocks)
    assert not any(name.startswith(("image.patches", "image.encoder.blocks.0.")) for name in stored.frozen.locked)
    assert_close(stored.gradients(), live.dense_gradients() if "image.lora_rank" not in changes else live.gradients())

    rng = np.random.default_rng(0)
    moved = {name: np.float32(x + rng.normal(0, 0.1, x.shape)) for name, x in live.trained.items()}
    wanted = image_features(live, Live(), moved)
    np.testing.assert_allclose(image_features(stored, stored.features.image, moved), wanted, atol=1e-5)
    assert np.abs(wanted - image_features(live, Live(), live.trained)).max() > 0.01

    planned = build.abstract_step(stored.config, stored.mesh).arguments[2].student.image
    assert (planned.shape, planned.dtype) == (stored.batch.student.image.shape, stored.batch.student.image.dtype)


def test_a_run_after_embed_runs_no_locked_block_and_writes_an_ordinary_model(toy, tmp_path, monkeypatch):
    fields = pretrained(tmp_path, image=SIGLIP) | {"data.store": tmp_path / "store", "data.eval": toy.table}
    locked = toy.config(**fields, locking="LL")
    run.embed(locked, tmp_path / "embed", toys.mesh(1))
    pooled = toys.contents(tmp_path / "store")
    fields |= {"locking": "UL", "image.trained_blocks": 0, "steps": 2}
    run.embed(toy.config(**fields), tmp_path / "embed", toys.mesh(1))
    filled = toys.contents(tmp_path / "store")
    assert pooled.items() < filled.items()
    (record,) = (tmp_path / "store").glob("blocks_*/store.json")
    assert json.loads(record.read_text())["tower"]["first_blocks"] == 2

    with monkeypatch.context() as patch:
        patch.setattr(encoders.ImageEncoder, "run", None)
        results = run.train(toy.config(**fields), tmp_path / "stored", toys.mesh(2))
    assert toys.contents(tmp_path / "store") == filled
    wanted = run.train(toy.config(**fields | {"data.store": "off"}), tmp_path / "live", toys.mesh(2))
    assert results["loss"] == pytest.approx(wanted["loss"], rel=1e-4)

    start, end = formats.load_model(str(tmp_path / "start")), formats.load_model(str(tmp_path / "stored/model"))
    assert end.spec.image == start.spec.image
    changed = {name for name, x in start.image.weights.items() if not np.array_equal(x, end.weights[name])}
    assert "image.pool.probe" in changed
    assert all(name.startswith(("image.pool.", "image.encoder.output_norm.")) for name in changed)


@pytest.mark.parametrize("changes", [{"augment.flip": True}, {"data.store": "off"}, {"image.trained_blocks": 2}])
def test_the_whole_tower_runs_if_its_images_change_or_no_block_is_locked(toy, tmp_path, changes):
    config = toy.config(**{"locking": "UU", "image.trained_blocks": 1} | changes)
    assert isinstance(build.choose_features(config, Workdir(tmp_path)).image, Live)


def test_a_disk_without_room_is_refused_with_advice_that_works(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "free_space", lambda path: 1000)
    fields = {"locking": "UU", "image.trained_blocks": 1, "steps": 1}
    with pytest.raises(InputError, match=r"--config\.data\.store=off"):
        run.train(toy.config(**fields), tmp_path, toys.mesh(1))
    assert not list(tmp_path.rglob("*.npy"))
    assert run.train(toy.config(**fields, data__store="off"), tmp_path, toys.mesh(1))["step"] == 1
