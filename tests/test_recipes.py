import dataclasses
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from lit_jax import config as configs
from lit_jax import formats
from lit_jax.models import sizes, two_tower
from lit_jax.modes import sweep
from lit_jax.training import build, run
from lit_jax.workdir import Workdir
from tests import toys

# auto only runs other recipes, and those of --mode=teach take their image tower from the teacher.
WHOLE_MODELS = sorted(configs.shipped_recipes().keys() - {"auto", "new_language", "query_encoder"})


@pytest.fixture
def no_downloads(monkeypatch):
    """Towers of the recipes' sizes, without weights."""
    toy = toys.model()
    toy = dataclasses.replace(
        toy, spec=dataclasses.replace(toy.spec, text=dataclasses.replace(toy.spec.text, positions=77))
    )

    def image(name, weights):
        assert "dinov2" in name or "vit" in name, f"The recipe names no image tower that we know, but {name}."
        spec = sizes.image_tower("vit", "S/14" if "dinov2" in name else "B/16", 224)
        preprocessing = dataclasses.replace(toy.preprocessing, size=224)
        return formats.ImageTower(spec, {}, preprocessing)

    def text(name, weights):
        assert "MiniLM" in name or "bert" in name, f"The recipe names no text tower that we know, but {name}."
        spec = sizes.text_tower("bert", "S" if "MiniLM" in name else "B", 30_522, 512)
        return formats.TextTower(spec, {}, toy.tokenizer)

    monkeypatch.setattr(formats, "load_image_tower", image)
    monkeypatch.setattr(formats, "load_text_tower", text)
    monkeypatch.setattr(formats, "load_vocabulary", lambda name: toy.tokenizer.vocabulary)
    monkeypatch.setattr(formats, "load_model", lambda name, weights: toy)


@pytest.mark.heavy
@pytest.mark.parametrize("name", WHOLE_MODELS)
def test_every_recipe_and_variant_builds_its_model_and_traces_its_step(toy, tmp_path, no_downloads, monkeypatch, name):
    one_source = {"data.weights": (), "data.yfcc": None, "data.alternate": False}
    recipe = configs.build(configs.recipe(name), {"data.train": str(toy.table), "sweep.seeds": [0], **one_source})
    seen = set()
    if recipe.sweep.variants:  # their bases are traced at full depth
        for size, encoder in sizes.SIZES.items():
            monkeypatch.setitem(sizes.SIZES, size, dataclasses.replace(encoder, depth=1))
    for _, config, _ in sweep.plan(recipe, Workdir(tmp_path)):
        if (program := (config.locking, config.loss.name, config.loss.targets, config.loss.split)) in seen:
            continue
        seen.add(program)
        step = build.abstract_step(config, toys.mesh(8))
        state, (after, metrics) = step.arguments[0], step.traced.out_info
        assert jax.tree.map(np.shape, after) == jax.tree.map(np.shape, state) and ("alpha" in metrics) == (
            config.loss.name == "psd"
        )


def test_the_clip_recipe_has_as_many_weights_as_open_clips_vit_b_32():
    import open_clip
    import torch

    with torch.device("meta"):
        theirs = sum(weight.numel() for weight in open_clip.CLIP(**open_clip.get_model_config("ViT-B-32")).parameters())
    towers = sizes.image_tower("clip", "B/32", 224), sizes.text_tower("clip", "M", 49_408, 77)
    spec = two_tower.TwoTowerSpec(*towers, *(two_tower.HeadSpec("linear", tower.width, 512) for tower in towers))
    assert sum(weight.size for weight in two_tower.shapes(spec).values()) == theirs


@pytest.mark.heavy
def test_lit_smalls_first_steps_on_real_pairs_give_the_released_losses(real_data, tmp_path, monkeypatch):
    """Recorded at commit 12b69b9, on the first 300 photos. So few are decoded by Pillow, as they were then."""
    header, *rows = (real_data / "flickr8k/train.tsv").read_text().splitlines()[:1501]
    (tmp_path / "t.tsv").write_text("\n".join([header, *(f"{real_data}/flickr8k/{row}" for row in rows)]))
    fields = {"data.train": tmp_path / "t.tsv", "steps": 6, "log_every": 1, "batch_size": 64, "least_aligned": 0}
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # real towers take minutes in the tests' unoptimised code
    command = [sys.executable, "-m", "lit_jax.main", "--config=lit_small", f"--workdir={tmp_path}/run", *flags]
    subprocess.run(command, check=True, cwd=toys.ROOT)
    logged = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    recorded = [4.234117, 4.257596, 4.008872, 3.873120, 3.636860, 3.241249]
    assert [line["loss"] for line in logged if "loss" in line] == pytest.approx(recorded, abs=1e-4)


@pytest.mark.slow
def test_the_quickstart_learns(tmp_path):
    results = run.train(configs.build(configs.recipe("quickstart")), tmp_path, toys.mesh(1))
    assert results["scores"]["text_to_image_r1"] >= 0.42 and results["scores"]["text_to_image_r10"] >= 0.72
    assert results["scores"]["validation_loss"] < results["scores_before"]["validation_loss"]


@pytest.mark.slow
def test_the_fast_quickstart_learns_without_steps(tmp_path):
    results = run.train(configs.build(configs.recipe("quickstart_fast")), tmp_path, toys.mesh(1))
    assert results["scores"]["text_to_image_r1"] > 0.315


@pytest.mark.slow
def test_lit_small_learns_flickr8k(real_data, tmp_path):
    sources = {"train": "flickr8k/train.tsv", "eval": "flickr8k/val.tsv", "zero_shot": "cifar10"}
    changes = {f"data.{field}": str(real_data / path) for field, path in sources.items()}
    scores = run.train(configs.build(configs.recipe("lit_small"), changes), tmp_path, toys.mesh(1))["scores"]
    assert scores["text_to_image_r1"] >= 0.22 and scores["image_to_text_r1"] >= 0.31
    assert scores["zero_shot_top1"] >= 0.38
