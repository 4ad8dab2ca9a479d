import dataclasses

import jax
import numpy as np
import pytest
import scipy.ndimage

import lit_jax
from input_pipeline.errors import InputError
from lit_jax import formats
from lit_jax.formats import model_folder
from lit_jax.models import positions, two_tower
from lit_jax.models.layers import Compute
from lit_jax.models.mixer import MixerSpec
from lit_jax.models.resnet import STATISTICS, ResNetSpec
from lit_jax.models.text import TextSpec
from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.vit import ViTSpec
from lit_jax.training import data, locked_towers, run
from lit_jax.training.init import initial_model
from tests import towers, toys

ENCODER = TransformerSpec(16, 2, 2, 32)
IMAGES = {
    "siglip": ViTSpec(ENCODER, 16, 8, "attention", class_token=False),
    "mixer": MixerSpec(16, 2, 6, 32, 16, 8),
    "resnet": ResNetSpec((1, 1), (8, 16), 4),
    "bit": ResNetSpec((1, 1), (8, 16), 4, groups=1, kind="bit"),
}
KINDS = [pytest.param(kind, marks=pytest.mark.heavy if kind == "resnet" else pytest.mark.slow) for kind in IMAGES]
T5 = TextSpec(
    dataclasses.replace(ENCODER, depth=1, rms_norm=True, other_biases=False, attention_width=6, relative_buckets=8),
    vocab_size=200,
    positions=0,
    pooling="mean",
)


def saved(kind, folder):
    toy = toys.model()
    spec = dataclasses.replace(toy.spec, image=IMAGES[kind], text=T5)
    model = dataclasses.replace(toy, spec=spec, weights=towers.random_weights(two_tower.shapes(spec)))
    model_folder.write(model, folder)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_every_tower_trains_but_for_its_statistics(toy, tmp_path, kind):
    before = saved(kind, tmp_path / "start")
    config = toy.config(init=tmp_path / "start", locking="UU", steps=2, microbatch_size=8, remat=True)
    run.train(config, tmp_path / "run", toys.mesh(1))
    after = formats.load_model(str(tmp_path / "run"))
    assert after.spec == before.spec
    still = {name for name, weight in before.weights.items() if np.array_equal(weight, after.weights[name])}
    # Softmax ignores a key's bias, and LayerNorm a token MLP's last one.
    idle = {name for name in still if name.endswith(("key.bias", "token_down.bias"))}
    assert still - idle == {name for name in before.weights if name.endswith(STATISTICS)}


@pytest.mark.parametrize("kind", KINDS)
def test_every_tower_embeds_into_a_store_and_runs_in_bfloat16(toy, tmp_path, kind):
    model = saved(kind, tmp_path / "start")
    run.embed(toy.config(init=tmp_path / "start", data__store_dtype="float32"), tmp_path / "run", toys.mesh(1))
    stored = np.concatenate([np.load(file) for file in (tmp_path / "run/store").glob("*.embeddings.npy")])
    pixels = model.preprocessing(toys.picture(0))[None]
    alone = towers.features(model.image, pixels)
    assert len(stored) == 32 and np.abs(stored - alone).max(axis=1).min() < 1e-5
    rough = jax.jit(two_tower.image_features, static_argnums=(0, 3))(
        model.spec.image, model.weights, pixels, Compute.choose("bfloat16")
    )
    assert rough.dtype == np.float32 and np.abs(rough - alone).max() < 0.05 * np.abs(alone).max()
    assert np.any(rough != alone) or kind == "resnet"  # a CPU rounds only in dense layers


@pytest.mark.parametrize(
    ("kind", "trains"),
    [
        ("siglip", ("encoder.blocks.1.", "encoder.output_norm.", "pool.")),
        ("mixer", ("blocks.1.", "output_norm.")),
        ("resnet", ("stages.1.0.",)),
        ("bit", ("stages.1.0.", "output_norm.")),
    ],
)
def test_trained_blocks_are_the_last_and_what_follows_them(toy, kind, trains):
    spec, weights = (
        dataclasses.replace(toys.model().spec, image=IMAGES[kind]),
        two_tower.part_shapes("image", IMAGES[kind]),
    )
    trained, _ = locked_towers.lock(spec, weights, "UU", trained_blocks=1)
    wanted = {name for name in weights if name.removeprefix("image.").startswith(trains) and "running" not in name}
    assert set(trained) == wanted
    with pytest.raises(InputError, match="has 2"):
        locked_towers.lock(spec, weights, "UU", trained_blocks=3)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("mixer", {"image__size": 32}, "only its own 16 pixels"),
        ("siglip", {"image__pooling": "first"}, "needs a class token"),
        ("resnet", {"locking": "uU", "image__depth": 1}, "neither"),
    ],
)
def test_what_a_tower_cannot_do_is_refused(toy, tmp_path, kind, changes, message):
    saved(kind, tmp_path / "start")
    with pytest.raises(InputError, match=message):
        initial_model.outline(toy.config(init=tmp_path / "start", **changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"image__size": 40, "text__max_tokens": 30, "loss__name": "sigmoid"},
        {"locking": "uu", "image__depth": 1, "text__tokenizer": "sentencepiece", "text__vocab_size": 30},
        {
            "locking": "Lu",
            "text__variant": "Ti",
            "text__depth": 1,
            "text__tokenizer": "wordpiece",
            "text__vocab_size": 60,
        },
    ],
)
def test_the_outline_is_what_gets_built(toy, changes):
    config = toy.config(**changes)
    model = initial_model.assemble(config, data.open_data(config).train)
    text = dataclasses.replace(model.spec.text, vocab_size=changes.get("text__vocab_size", model.spec.text.vocab_size))
    wanted = dataclasses.replace(model.spec, text=text), model.preprocessing, model.tokenizer.framing
    assert initial_model.outline(config) == wanted
    formats.bundle.check_weights("the model", model.weights, two_tower.shapes(model.spec))


def test_biases_and_the_end_token_follow_the_config(toy):
    changes = {"loss.name": "sigmoid", "loss.initial_bias": -3, "head_bias": True, "text.end_token": False}
    usual, changed = (initial_model.assemble(toy.config(**each), None) for each in ({}, changes))
    added = changed.weights.keys() - usual.weights.keys()
    assert changed.weights["logit_bias"] == -3 and {name.partition(".")[0] for name in added} == {
        "logit_bias",
        "text_head",
    }
    assert changed.tokenizer(["red cat"]).lengths == usual.tokenizer(["red cat"]).lengths - 1


def test_given_embeddings_stand_in_for_the_image_tower(toy, tmp_path):
    np.save(tmp_path / "given.npy", np.ones((3, 5), np.float32))
    spec = initial_model.outline(toy.config(data__train=tmp_path / "given.npy")).spec
    assert spec.image == two_tower.ExternalSpec(5)
    weights = towers.random_weights(two_tower.shapes(spec))
    model_folder.write(dataclasses.replace(toys.model(), spec=spec, weights=weights), tmp_path / "model")
    with pytest.raises(InputError, match="no image tower"):
        lit_jax.load(tmp_path / "model").encode_images(toys.picture(0))
    with pytest.raises(InputError, match="are 5 wide"):
        initial_model.outline(toy.config(data__train=tmp_path / "given.npy", init=toy.model))


def test_positions_resize_as_each_library_does():
    import torch
    from torch.nn.functional import interpolate

    rng = np.random.default_rng(0)
    for old, new in rng.integers(2, 20, (20, 2)).tolist():
        grid = rng.normal(size=(old, old, 3)).astype(np.float32)
        planes = torch.tensor(grid).permute(2, 0, 1)[None]
        for library, wanted in {
            "transformers": interpolate(planes, new, mode="bicubic")[0].permute(1, 2, 0),
            "timm": interpolate(planes, new, mode="bicubic", antialias=True)[0].permute(1, 2, 0),
            "big_vision": scipy.ndimage.zoom(grid, (new / old, new / old, 1), order=1, mode="nearest"),
        }.items():
            spec = ViTSpec(ENCODER, new, 1, class_token=False, resize_as=library)
            np.testing.assert_allclose(
                positions.resize_grid(grid.reshape(-1, 3), spec), wanted.reshape(-1, 3), atol=2e-5
            )
        wanted = interpolate(planes[:, :, 0], old + new, mode="linear")[0].T
        np.testing.assert_allclose(positions.interpolate(grid[0], old + new), wanted, atol=2e-5)
