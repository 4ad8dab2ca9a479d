"""Folders of models that open_clip itself built, against open_clip's own embeddings."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import lit_jax
from lit_jax import config, formats
from lit_jax.formats import model_folder, perception
from lit_jax.formats.export import export, fast_tokenizer
from lit_jax.formats.open_clip import hidden_layer
from lit_jax.models.perception import PerceptionSpec
from lit_jax.models.two_tower import HeadSpec, TwoTowerSpec
from lit_jax.training import run
from lit_jax.training.init import initial_model
from tests import exported, towers

TEXTS = ["the dog", "", "A Dog, the dog.", "dog\u2019s &amp; the_dog"]
VIT = {"image_size": 16, "patch_size": 8, "width": 16, "head_width": 8, "layers": 1}
TEXT = {"context_length": 12, "vocab_size": 600, "width": 16, "heads": 2, "layers": 1, "hf_tokenizer_name": "."}
TIMM = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
SIGLIP = {"timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map", "timm_proj": "none"}
PERCEPTION = {"timm_model_name": "vit_pe_core_base_patch16_224", "timm_pool": "map", "timm_proj": None}
PERCEPTION |= {"image_size": 24, "timm_model_kwargs": TIMM | {"img_size": 24, "embed_dim": 32, "depth": 2}}
VOCABULARIES = {"siglip": "bert", "so400m": "bert", "roberta": "bert", "metaclip 2": "t5"}  # the others have CLIP's
ROBERTA = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
CONFIGS = {
    "clip": {"vision_cfg": VIT, "text_cfg": TEXT, "quick_gelu": True},
    "siglip": {
        "vision_cfg": SIGLIP | {"image_size": 16, "timm_model_kwargs": TIMM},
        "text_cfg": TEXT
        | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last", "norm_kwargs": {"eps": 1e-6}}
        | {"tokenizer_kwargs": {"clean": "canonicalize"}},
        "custom_text": True,
        "init_logit_bias": -10,
    },
    "so400m": {
        "vision_cfg": SIGLIP
        | {"timm_model_name": "vit_so400m_patch16_siglip_256", "image_size": 20}
        | {"timm_model_kwargs": TIMM | {"img_size": 20}},
        "text_cfg": TEXT | {"no_causal_mask": True, "pool_type": "last", "mlp_ratio": 3.7362},
    },
    "perception": {"vision_cfg": PERCEPTION, "text_cfg": TEXT, "custom_text": True},
    "perception without a class token": {
        "vision_cfg": PERCEPTION | {"timm_model_name": "vit_pe_core_gigantic_patch14_448"},
        "text_cfg": TEXT,
    },
    "metaclip 2": {"vision_cfg": VIT, "text_cfg": TEXT | {"pool_type": "eos", "eos_id": 1}},
    "timm's clip": {
        "vision_cfg": {"timm_model_name": "vit_base_patch16_clip_224", "timm_pool": "", "image_size": 16}
        | {"timm_model_kwargs": TIMM},
        "text_cfg": TEXT,
        "quick_gelu": True,
    },
    "roberta": {"vision_cfg": VIT | {"pool_type": "avg", "ls_init_value": 0.5}, "text_cfg": {"context_length": 12}},
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", CONFIGS)
def test_we_embed_as_open_clip_does_and_export_back_to_it(name, tmp_path):
    import open_clip
    import safetensors.torch
    import torch

    settings = CONFIGS[name] | {"embed_dim": 16}
    _, tokenizer = exported.text_tower(VOCABULARIES.get(name, "clip"))
    fast_tokenizer.write(tokenizer, tmp_path)
    if name == "roberta":
        more = {"vocab_size": 600, "pad_token_id": fast_tokenizer.pad_id(tokenizer), "max_position_embeddings": 20}
        towers.edit(tmp_path / "config.json", model_type="roberta", **ROBERTA, **more)
        wrapper = {"hf_model_name": str(tmp_path), "hf_tokenizer_name": ".", "hf_model_pretrained": False}
        settings["text_cfg"] = settings["text_cfg"] | wrapper
    towers.edit(tmp_path / "open_clip_config.json", model_cfg=settings)
    theirs, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}", pretrained_text=False)
    safetensors.torch.save_file(towers.disturb(theirs).state_dict(), tmp_path / "open_clip_model.safetensors")

    paths = exported.images(tmp_path)
    with torch.inference_mode():
        images = theirs.encode_image(torch.stack([preprocess(Image.open(path)) for path in paths]), normalize=True)
        texts = theirs.encode_text(open_clip.get_tokenizer(f"local-dir:{tmp_path}")(TEXTS), normalize=True)
    ours = formats.load_model(str(tmp_path))
    for found, expected in zip(exported.embed(ours, paths, TEXTS), (images, texts), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert ours.weights["log_scale"] == theirs.logit_scale.item()

    model_folder.write(ours, tmp_path / "ours")
    export(formats.load_model(str(tmp_path / "ours")), "open_clip", tmp_path / "back")
    embed = exported.consumer("open_clip", tmp_path / "back")
    for found, expected in zip(embed(paths, TEXTS), (images, texts), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    again = formats.load_model(str(tmp_path / "back"))
    assert again.tokenizer.framing == ours.tokenizer.framing
    assert again.spec.image.encoder == ours.spec.image.encoder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    export(exported.MODELS["clip"](), "open_clip", path := tmp_path_factory.mktemp("open_clip") / "model")
    return path


@pytest.mark.heavy
def test_a_fine_tuned_perception_encoder_and_text_mlp_go_back(toy, tmp_path):
    encoder = exported.encoder(depth=1, **perception.TRAITS)
    image = PerceptionSpec(encoder, 16, 8, "attention", patch_bias=False, resize_as="timm", pool_mlp_width=24)
    text, tokenizer = exported.text_tower("bert")
    text = dataclasses.replace(text, projections=(hidden_layer(16, 8),))
    spec = TwoTowerSpec(image, text, HeadSpec("linear", 16, 8, bias=True), HeadSpec("linear", 12, 8))
    start = exported.with_weights(spec, tokenizer)
    export(start, "open_clip", tmp_path / "start")

    fields = {"init": str(tmp_path / "start"), "locking": "UU", "data.train": toy.fields()["data.train"]}
    sizes = {"steps": 2, "batch_size": 8}
    run.train(config.build(config.defaults(), fields | sizes), tmp_path / "run")
    tuned = formats.load_model(str(tmp_path / "run"))
    export(tuned, "open_clip", tmp_path / "back")
    back = formats.load_model(str(tmp_path / "back"))
    assert back.spec == spec
    np.testing.assert_equal(back.weights, tuned.weights)
    for name in ("image.positions", "text.projections.0.dense.kernel"):
        assert np.abs(back.weights[name] - start.weights[name]).max() > 0


def test_it_serves_as_init_and_as_either_towers(folder):
    whole = lit_jax.load(folder).bundle
    for fields in ({"init": str(folder)}, {"image.init": str(folder), "text.init": str(folder)}):
        start = initial_model.assemble(config.build(config.defaults(), fields | {"data.train": "unused"}), None)
        for name in ("text.tokens", "image.class_token"):
            np.testing.assert_array_equal(start.weights[name], whole.weights[name])


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("vision_cfg", "qk_norm", True),
        ("vision_cfg", "layers", [1, 1, 1, 1]),
        ("vision_cfg", "timm_model_name", "convnext_base"),
        ("vision_cfg", "pos_embed_type", "sin_cos_2d"),
        ("text_cfg", "embed_cls", True),
        ("text_cfg", "eos_id", 3),
        (None, "multimodal_cfg", {"width": 16}),
    ],
)
def test_what_we_do_not_follow_is_refused_by_name(folder, section, key, value, tmp_path):
    for file in folder.glob("tokenizer*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    settings = json.loads((folder / "open_clip_config.json").read_bytes())
    settings["model_cfg"].get(section, settings["model_cfg"])[key] = value
    towers.edit(tmp_path / "open_clip_config.json", **settings)
    with pytest.raises(lit_jax.InputError, match="pool_type=eos" if key == "eos_id" else key):
        formats.load_model(str(tmp_path))


def test_an_override_of_the_text_towers_config_is_refused_unless_it_changes_nothing(tmp_path):
    export(exported.MODELS["dinov2"](), "open_clip", tmp_path)
    settings = json.loads((tmp_path / "open_clip_config.json").read_bytes())
    settings["model_cfg"]["text_cfg"]["hf_model_config"] |= {"hidden_dropout_prob": 0.3, "hidden_act": "relu"}
    towers.edit(tmp_path / "open_clip_config.json", **settings)
    with pytest.raises(lit_jax.InputError, match=r"hf_model_config\.hidden_act=relu"):
        formats.load_model(str(tmp_path))
    towers.edit(tmp_path / "config.json", hidden_act="relu")
    assert formats.load_model(str(tmp_path)).spec.text.encoder.activation == "relu"


@pytest.mark.parametrize(
    ("other", "has_safetensors"),
    [
        ({"model_type": "siglip", "auto_map": {"AutoModel": "shop.Model"}}, True),
        ({"model_type": "clip"}, False),
        ({"architecture": "convnext_base"}, True),
        ({"architecture": "vit_base_patch16_clip_224"}, False),
        ([], False),
    ],
)
def test_another_format_that_we_cannot_read_is_passed_over(folder, other, has_safetensors, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(other))
    (tmp_path / ("model.safetensors" if has_safetensors else "pytorch_model.bin")).write_text("never read")
    alone = formats.load_model(str(folder))
    assert formats.load_model(str(tmp_path)).spec == alone.spec
    assert formats.load_image_tower(str(tmp_path)).spec == alone.spec.image
    assert formats.load_text_tower(str(tmp_path)).spec == alone.spec.text


def test_transformers_files_come_first_but_texts_are_cleaned_as_in_training(folder, tmp_path):
    export(exported.MODELS["siglip"](), "transformers", tmp_path)
    shutil.copy(folder / "open_clip_config.json", tmp_path)
    (tmp_path / "open_clip_model.safetensors").write_text("never read")
    for load in (formats.load_model, formats.load_text_tower):
        assert load(str(tmp_path)).tokenizer.framing.cleaning == "open_clip_whitespace"


def test_pickled_weights_are_not_opened(folder, tmp_path):
    for file in folder.iterdir():
        (tmp_path / file.name.replace("model.safetensors", "pytorch_model.bin")).write_bytes(file.read_bytes())
    with pytest.raises(lit_jax.InputError, match=r"has no open_clip_model\.safetensors\. Pickled"):
        formats.load_model(str(tmp_path))
