import dataclasses
import json

import jax
import numpy as np
import pytest
import scipy.ndimage

import lit_jax
from input_pipeline.errors import InputError
from input_pipeline.text.tokenizer import Tokenizer
from lit_jax import config as configs
from lit_jax import formats
from lit_jax.formats import model_folder
from lit_jax.models import positions, two_tower
from lit_jax.models.layers import Compute
from lit_jax.models.mixer import MixerSpec
from lit_jax.models.resnet import STATISTICS, ResNetSpec
from lit_jax.models.text import TextSpec
from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.vit import ViTSpec
from lit_jax.training import data, locked_towers, resuming, run
from lit_jax.training.init import initial_model
from lit_jax.workdir import Workdir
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


@pytest.fixture(scope="module")
def unmasked(tmp_path_factory):
    """A model whose text tower reads its padding, as SigLIP's does. It was trained on 12 tokens."""
    folder, model = tmp_path_factory.mktemp("unmasked") / "model", toys.model()
    framing = dataclasses.replace(model.tokenizer.framing, fill=0)
    model_folder.write(dataclasses.replace(model, tokenizer=Tokenizer(model.tokenizer.vocabulary, framing)), folder)
    return folder


def from_a_recipe(toy, max_tokens, **changes):
    recipe = configs.defaults()
    recipe.text.max_tokens = max_tokens
    return configs.build(recipe, toy.fields(**changes))


def length_of(config):
    return initial_model.outline(config).framing.max_tokens


@pytest.mark.parametrize("locking", ["LL", "LU"])
@pytest.mark.parametrize("field", ["init", "text.init"])
def test_a_recipes_length_leaves_a_tower_without_a_padding_mask_as_it_is(toy, unmasked, locking, field):
    start = initial_model.assemble(from_a_recipe(toy, 6, locking=locking, **{field: unmasked}), None)
    assert start.tokenizer.framing == model_folder.read(unmasked).tokenizer.framing
    assert length_of(from_a_recipe(toy, 6, locking=locking)) == 6  # this tower has a mask


def test_the_users_length_is_followed_only_where_such_a_tower_trains(toy, unmasked):
    fields = {"text.init": unmasked, "text.max_tokens": 6}
    assert length_of(toy.config(**fields)) == length_of(toy.config(**fields, locking="Lu")) == 6
    assert length_of(toy.config(**fields | {"text.max_tokens": 12}, locking="LL")) == 12
    for untrained in ({"locking": "LL"}, {"steps": 0}):
        with pytest.raises(InputError, match=r"no padding mask.*--config\.text\.max_tokens=12"):
            length_of(toy.config(**fields, **untrained))


def test_positions_are_interpolated_only_where_the_tower_can_relearn_them(toy):
    assert length_of(from_a_recipe(toy, 30)) == length_of(toy.config(text__max_tokens=30)) == 30
    assert length_of(from_a_recipe(toy, 30, locking="LL")) == 16
    with pytest.raises(InputError, match="has 16 positions"):
        length_of(toy.config(text__max_tokens=30, locking="LL"))


def test_a_run_of_the_first_release_keeps_the_length_that_it_recorded(toy, unmasked, tmp_path):
    fields = {"text.init": unmasked, "locking": "LL"}
    workdir = Workdir(tmp_path)
    workdir.write_config(from_a_recipe(toy, 6, **fields), {})
    settings = workdir.read_settings()
    del settings["text"]["change_length"]
    workdir.config.write_text(json.dumps(settings))
    workdir.write_results({})
    for config in (from_a_recipe(toy, 6, **fields), toy.config(text__max_tokens=6, **fields)):
        config = resuming.as_started(workdir, config, ["text.max_tokens"])
        assert resuming.check(workdir, config, {}) == [] and length_of(config) == 6


def test_the_sigmoid_loss_is_refused_for_a_model_without_a_bias_until_one_is_given(toy, tmp_path):
    fields = {"init": toy.model, "loss.name": "sigmoid", "steps": 0}
    with pytest.raises(InputError, match="has no logit bias"):
        run.train(toy.config(**fields), tmp_path, toys.mesh(1))
    run.train(toy.config(**fields, loss__initial_bias=-3), tmp_path, toys.mesh(1))
    assert lit_jax.load(tmp_path).weights["logit_bias"] == -3
