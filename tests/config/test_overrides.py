import dataclasses
import json

import pytest

from lit_jax import InputError, config
from lit_jax.config import checks

RECIPE = """
from lit_jax.config import defaults
from neighbour import STEPS

def get_config(size="32"):
    config = defaults()
    with config.unlocked():
        config.base_rate = 0.5
    config.steps, config.image.size = STEPS, int(size)
    config.optimizer.learning_rate = config.get_ref("base_rate") * 2
    config.eval_every = config.get_ref("steps") // 5
    config.loss.options = {"margin": 0.1}
    config.sweep.variants = [{"name": "long", "steps": 50}]
    return config
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "neighbour.py").write_text("STEPS = 10")
    (tmp_path / "mine.py").write_text(RECIPE)
    return str(tmp_path / "mine.py")


def test_a_recipe_takes_an_argument(mine):
    assert [config.recipe(name).image.size for name in (mine, f"{mine}:64")] == [32, 64]
    with pytest.raises(InputError, match="takes 0 positional arguments"):
        config.recipe("lit_small:64")


def test_a_recipes_own_fields_can_be_overridden_and_references_follow(mine):
    recipe = config.recipe(mine)
    built = config.build(recipe, {"base_rate": "0.25", "steps": "20", "loss.options.hard": "true"})
    assert (built.optimizer.learning_rate, built.eval_every, built.extra) == (0.5, 4, {"base_rate": 0.25})
    assert built.loss.options == {"margin": 0.1, "hard": True} and built.sweep.variants[0]["eval_every"] == 10
    assert config.build(recipe).optimizer.learning_rate == 1
    assert config.build(json.loads(json.dumps(dataclasses.asdict(built)))) == built == config.build(built)


def test_a_field_of_its_own_that_looks_like_a_typo_is_refused():
    recipe = config.defaults().unlock()
    recipe.batchsize = 8
    with pytest.raises(InputError, match="Did you mean batch_size"):
        config.build(recipe)


@pytest.mark.parametrize("name", ["lit_small", "lit_multilingual"])
def test_another_image_tower_keeps_its_own_size_unless_one_is_set(name):
    def size(recipe, **changes):
        return config.build(recipe, changes).image.size

    recipe, siglip = config.recipe(name), "google/siglip-base-patch16-224"
    assert size(recipe) == 112
    assert size(recipe, **{"image.init": siglip}) is None and size(recipe, init=siglip) is None
    assert size(recipe, **{"image.init": siglip, "image.size": "112"}) == 112
    recipe.image.init = siglip
    assert size(recipe) is None
    recipe.image.size = 160
    assert size(recipe, **{"image.init": "another"}) == 160


@pytest.mark.parametrize("folder", ["dinov2-small", "not-dinov2-small/tower", "tower"])
def test_lit_small_knows_its_tower_by_what_it_is_and_not_by_its_path(tmp_path, folder):
    def size(field, **settings):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "config.json").write_text(json.dumps(settings))
        return config.build(config.recipe("lit_small"), {field: tmp_path / folder}).image.size

    assert size("image.init", model_type="dinov2", hidden_size=384) == 112
    assert size("image.init", model_type="dinov2", hidden_size=768) is None
    assert size("image.init", model_type="vit", hidden_size=384) is None
    assert size("init", model_type="siglip") is None


@pytest.mark.parametrize("source", ["pairs.npy", "pairs.NPY@train"])
def test_external_embeddings_need_no_image_tower(source):
    fields = {"locking": "Lu", "text.variant": "Ti"}
    checks.check_towers(config.build(config.Config(), fields | {"data.train": source}))
    with pytest.raises(InputError, match="needs a pretrained image tower"):
        checks.check_towers(config.build(config.Config(), fields | {"data.train": "pairs.tsv@train"}))
