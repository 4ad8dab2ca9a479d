"""What is released keeps working, at the import path that it was released under. Entries are only ever added."""

import dataclasses
import inspect
import json
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import lit_jax
from input_pipeline import sources
from lit_jax import config, main
from lit_jax.formats import export

_MASKS = "valid=None, groups=None, mesh=None, per_device=False, tile=4096"
_TEMPLATES = ("a photo of a {}.", "a picture of a {}.", "the {}")
SIGNATURES = {
    "lit_jax:load": "(name, *, precision='float32')",
    "lit_jax:evaluate": "(model, tasks=(), *, pairs=None, classes=None, templates=None, **fields)",
    "lit_jax:Model": "(bundle, compute, mesh=None)",
    "lit_jax.losses:aligned_rows": "(lots, alpha, valid=None)",
    "lit_jax.losses:aligned_share": "(step, steps, start=0.8, end=0.2, schedule='cosine')",
    "lit_jax.losses:distillation_loss": (
        f"(image, text, scale, teacher_image, teacher_text, teacher_scale, weight=1.0, *, {_MASKS})"
    ),
    "lit_jax.losses:self_distillation_loss": (
        f"(image, text, scale, alpha=0.5, aligned=None, teacher_temperature=0.1, targets='swapped', *, {_MASKS})"
    ),
    "lit_jax.losses:sigmoid_loss": f"(image, text, scale, bias, *, {_MASKS})",
    "lit_jax.losses:softmax_loss": f"(image, text, scale, *, {_MASKS})",
    "lit_jax.config:defaults": "()",
    "lit_jax.config:recipe": "(name)",
    "lit_jax.config:build": "(base, changes={})",
    "lit_jax.main:main": "(argv=None)",
    "lit_jax.formats:Bundle": "(spec, weights, preprocessing, tokenizer)",
    "lit_jax.formats:ImageTower": "(spec, weights, preprocessing)",
    "lit_jax.formats:TextTower": "(spec, weights, tokenizer)",
    "lit_jax.formats:load_image_tower": "(name, weights=True)",
    "lit_jax.formats:load_model": "(name, weights=True)",
    "lit_jax.formats:load_text_tower": "(name, weights=True)",
    "lit_jax.formats:load_vocabulary": "(name)",
    "lit_jax.formats.export:export": "(model, format, output, facts=None)",
    "lit_jax.training.run:train": "(config, workdir, mesh=None, *, accept_changes=False)",
    "lit_jax.training.run:embed": "(config, workdir, mesh=None)",
    "input_pipeline.images:decode": "(picture)",
    "input_pipeline.sources:Options": (
        "(format=None, image_column=None, caption_column=None, group_column=None, max_unreadable=0.05, "
        "id_column=None, language_column=None, yfcc=False, only=None)"
    ),
    "input_pipeline.sources:read_classes": (
        "(source, max_unreadable=0.05, *, split=None, label_key='label', data_dir=None)"
    ),
    "input_pipeline.sources:read_pairs": "(source, options)",
    "lit_jax:Model.encode_images": "(self, images)",
    "lit_jax:Model.encode_texts": "(self, texts)",
    "lit_jax:Model.encode_classes": f"(self, classes, templates={_TEMPLATES})",
    "lit_jax:Model.classify": f"(self, images, classes, templates={_TEMPLATES})",
    "lit_jax:Model.search": "(self, queries, index, k=10)",
    "lit_jax:Model.digest": "(self, side)",
    "lit_jax:Model.project": "(self, side, features)",
    "lit_jax.formats.export:check_output": "(format, output, formats=export.FORMATS)",
}
MODES = ["train", "embed", "sweep", "plan", "dedup", "eval", "encode", "export", "report"]
FLAGS = "mode config workdir accept_changes model step format source side runs output topology images cluster"
FLAGS += " coordinator hosts host"
CONFIGS = json.loads((Path(__file__).parent / "released/v1/configs.json").read_text())


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_still_binds_in_the_same_way(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name][1:-1]}: None")).parameters
    now = inspect.signature(pkgutil.resolve_name(name)).parameters
    positional = [name for name, each in released.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert list(now)[: len(positional)] == positional
    for each in released.values():
        assert now[each.name].kind == each.kind
        assert each.default is each.empty or now[each.name].default == each.default
    assert all(each.default is not each.empty for each in now.values() if each.name not in released)


def test_the_other_released_names(toy):
    assert issubclass(lit_jax.InputError, ValueError)
    assert {"open_clip", "transformers", "npz", "savedmodel", "stablehlo", "onnx"} <= export.FORMATS.keys()
    model = lit_jax.load(toy.model)
    assert model.scale == pytest.approx(np.exp(model.bundle.weights["log_scale"]))
    assert (model.compute.dtype, model.mesh.axis_names) == (np.float32, ("replica", "fsdp"))
    assert model.image_encoder.tower.spec == model.bundle.spec.image
    np.testing.assert_allclose(
        lit_jax.Model(model.bundle, model.compute).encode_texts("a cat"), model.encode_texts("a cat")
    )

    pairs = sources.read_pairs(str(toy.table), sources.Options())
    assert [pairs.pictures.name(index) for index in pairs.picture] == [name for name, _ in toy.rows]
    assert pairs.captions.to_pylist() == [caption for _, caption in toy.rows]
    classes = sources.read_classes(str(toy.folder / "classes"))
    assert all(classes.names[label] in classes.pictures.name(index) for index, label in enumerate(classes.label))


def test_every_released_flag_and_mode(capsys):
    with pytest.raises(SystemExit):
        main.main(["--help"])
    words = set(capsys.readouterr().out.split())
    assert {*MODES, *(f"--{flag}" for flag in FLAGS.split())} <= words


@pytest.mark.parametrize("recipe", [None, *CONFIGS["recipes"]])
def test_the_defaults_and_each_recipe_keep_their_values(recipe):
    built = config.build(config.recipe(recipe) if recipe else config.defaults())
    assert isinstance(built, config.Config)
    values = json.loads(json.dumps(dataclasses.asdict(built)))
    for name, value in (CONFIGS["defaults"] | CONFIGS["recipes"].get(recipe, {})).items():
        section, _, field = name.rpartition(".")
        if not name.startswith("checkpoint_"):  # when a run saves does not change what it trains
            assert (values[section] if section else values)[field] == value, name


def test_the_released_variables_are_still_read():
    source = "".join(path.read_text() for path in Path(sources.__file__).parents[1].rglob("*.py"))
    assert all(f'"LIT_JAX_{name}"' in source for name in ("CACHE", "CACHE_GB", "INDEX"))
