"""timm's own folders, and timm as an independent reader of AugReg's and BiT's .npz files."""

import dataclasses
import json

import numpy as np
import pytest

from input_pipeline.errors import InputError
from lit_jax import formats
from lit_jax.formats import big_vision_names, layout
from lit_jax.formats import timm as our_timm
from lit_jax.formats.settings import Settings
from lit_jax.models import sizes, two_tower
from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.vit import ViTSpec
from lit_jax.training.init import initial_model
from tests import towers

pytestmark = pytest.mark.heavy
TINY_VIT = {"embed_dim": 24, "depth": 2, "num_heads": 2, "patch_size": 8, "img_size": 32}


@pytest.fixture(scope="module")
def timm():
    import timm

    return timm


def save(timm, model, folder, **changes):
    timm.models.save_for_hf(model, folder, model_args=changes, safe_serialization=True)
    return str(folder)


def check(tower, model, size):
    pixels = towers.pixels(size)
    theirs = model.forward_head(model.forward_features(towers.for_torch(pixels, tower.spec.mean, tower.spec.std)), True)
    np.testing.assert_allclose(towers.features(tower, pixels), theirs.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("vit_base_patch16_224", 56),
        ("vit_base_patch32_clip_quickgelu_224", 24),
        ("vit_small_patch14_reg4_dinov2", 40),
        ("vit_base_patch32_siglip_256", 24),
        ("vit_pe_core_small_patch16_384", 40),
    ],
)
def test_random_vits_equal_timm_at_other_sizes(timm, toy, tmp_path, name, size):
    model = towers.disturb(timm.create_model(name, **TINY_VIT))
    tower = initial_model.image_tower(
        toy.config(image__init=save(timm, model, tmp_path, **TINY_VIT), image__size=size), None
    )
    model.set_input_size(size)
    check(tower, model, size)


def test_every_siglip_and_perception_encoder_has_timms_sizes_and_activation(timm, monkeypatch, tmp_path):
    from timm.models import eva, vision_transformer

    def arguments(variant, pretrained, **given):
        return given

    monkeypatch.setattr(vision_transformer, "_create_vision_transformer", arguments)
    monkeypatch.setattr(eva, "_create_eva", arguments)
    names = timm.list_models(["vit_*_siglip_???", "vit_pe_core_*"])
    assert len(names) > 20
    for name in names:
        theirs = timm.models.model_entrypoint(name)()
        ours, _ = our_timm.architecture(Settings(tmp_path, {"architecture": name}), Settings(tmp_path, {}), 224)
        encoder = ours.encoder
        assert (encoder.width, encoder.depth, encoder.heads) == (
            theirs["embed_dim"],
            theirs["depth"],
            theirs["num_heads"],
        )
        assert encoder.mlp_width == int(encoder.width * theirs.get("mlp_ratio", 4))
        assert encoder.activation == theirs.get("act_layer", "gelu")
        assert (ours.patch, ours.class_token) == (theirs["patch_size"], theirs.get("class_token", True))
        if "_pe_" in name:
            assert (ours.rotary_grid, ours.rotary_grid) == theirs["ref_feat_shape"]
            assert ours.rotary_offset == theirs.get("rope_grid_offset", 0)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("mixer_s32_224", 224),
        pytest.param("resnet26", 33, marks=pytest.mark.slow),
        pytest.param("resnetv2_50x1_bit", 64, marks=pytest.mark.slow),
    ],
)
def test_random_mixers_and_resnets_equal_timm(timm, tmp_path, name, size):
    model = towers.disturb(timm.create_model(name), 0.02)
    check(formats.load_image_tower(save(timm, model, tmp_path)), model, size)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_real_resnets_equal_timm_from_an_image(timm, name):
    tower, model = formats.load_image_tower(name), timm.create_model(f"hf-hub:{name}", True, num_classes=0).eval()
    image = towers.STRIPES.crop((0, 0, 452, 301))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    theirs = model(transform(image)[None])
    np.testing.assert_allclose(towers.features(tower, tower.preprocessing(image)[None]), theirs.detach(), atol=1e-4)


@pytest.mark.slow
def test_every_architecture_that_we_accept_has_timms_shapes_and_settings(timm, tmp_path):
    import torch

    accepted = []
    for name in timm.list_models(["vit_*", "mixer_*", "resnet*"]):
        data = dataclasses.asdict(timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg())
        del data["state_dict"]
        (tmp_path / "config.json").write_text(json.dumps({"architecture": name, "pretrained_cfg": data}))
        try:
            spec = formats.load_image_tower(str(tmp_path), weights=False).spec
        except InputError:
            continue
        with torch.device("meta"):
            model = timm.create_model(name)
        names = our_timm.VIT if isinstance(spec, ViTSpec) else getattr(our_timm, spec.kind.upper())
        theirs = {key: np.broadcast_to(np.float32(0), x.shape) for key, x in model.state_dict().items()}
        if getattr(model, "no_embed_class", False):
            theirs["pos_embed"] = np.pad(theirs["pos_embed"], [(0, 0), (1, 0), (0, 0)])
        assert {key: x.shape for key, x in names.select(theirs).items()} == {
            key: like.shape for key, like in layout.their_shapes(names.places("image", spec)).items()
        }, name
        if isinstance(spec, ViTSpec):
            block, ours = model.blocks[0], spec.encoder
            activations = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu"}
            assert (ours.heads, ours.norm_epsilon) == (block.attn.num_heads, block.norm1.eps), name
            assert ours.activation == activations[type(block.mlp.act).__name__], name
            assert our_timm.POOLINGS[spec.pooling] == model.global_pool, name
        accepted.append(name)
    assert len(accepted) > 50


@pytest.mark.parametrize(
    "change", [{"qkv_bias": False, "act_layer": "relu", "mlp_ratio": 1.5}, {"pre_norm": True, "init_values": 0.1}]
)
def test_changes_to_an_architecture_are_followed(timm, tmp_path, change):
    model = towers.disturb(timm.create_model("vit_tiny_patch16_224", **TINY_VIT, **change))
    check(formats.load_image_tower(save(timm, model, tmp_path, **TINY_VIT, **change)), model, 32)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"crop_pct": 0.95},
        {"crop_pct": 1.15},
        {"crop_mode": "squash"},
        {"crop_mode": "squash", "crop_pct": 1},
        {"interpolation": "lanczos"},
        {"input_size": [3, 97, 97]},
        {"mean": [0.3], "std": [0.1, 0.2, 0.3]},
    ],
    ids=str,
)
def test_images_are_prepared_as_by_timm(timm, tmp_path, change):
    towers.edit(tmp_path / "config.json", architecture="resnet18", pretrained_cfg=change | {"tag": "x"})
    tower = formats.load_image_tower(str(tmp_path), weights=False)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=change | {"tag": "x"}))
    ours = towers.for_torch(tower.preprocessing(towers.STRIPES)[None], tower.spec.mean, tower.spec.std)
    np.testing.assert_allclose(ours[0], transform(towers.STRIPES), atol=1e-5)


def test_timm_reads_an_augreg_file_as_we_do(timm, tmp_path):
    spec = ViTSpec(TransformerSpec(24, 2, 2, 96), 32, 8)
    weights = towers.random_weights(two_tower.part_shapes("image", spec))
    arrays = layout.write(weights, big_vision_names.VIT.places("image", spec))
    for new, old in [("Attention_0", "Attention_1"), ("LayerNorm_1", "LayerNorm_2"), ("MlpBlock_0", "MlpBlock_3")]:
        arrays = {name.replace(new, old): x for name, x in arrays.items()}
    np.savez(tmp_path / "vit.npz", **arrays, **{"head/kernel": np.ones((24, 3)), "head/bias": np.ones(3)})
    model = timm.create_model("vit_base_patch16_224", act_layer="gelu_tanh", num_classes=3, **TINY_VIT).eval()
    model.load_pretrained(str(tmp_path / "vit.npz"))
    check(formats.load_image_tower(str(tmp_path / "vit.npz")), model, 32)


def test_timm_reads_a_bit_file_as_we_do(timm, tmp_path):
    spec = dataclasses.replace(sizes.bit(50, 1), depths=(1, 2), widths=(256, 512))
    weights = towers.random_weights(two_tower.part_shapes("image", spec))
    arrays = layout.write(weights, big_vision_names.BIT.places("image", spec))
    np.savez(tmp_path / "bit.npz", **arrays, **{"resnet/head/conv2d/kernel": np.ones((1, 1, 512, 3))})
    model = timm.models.ResNetV2([1, 2], (256, 512), stem_type="fixed").eval()
    model.load_pretrained(str(tmp_path / "bit.npz"))
    check(formats.load_image_tower(str(tmp_path / "bit.npz")), model, 32)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnet50d"}, "architecture=resnet50d"),
        ({"architecture": "vit_base_patch16_224", "global_pool": "avg"}, "global_pool=avg"),
        ({"architecture": "resnet50", "model_args": {"output_stride": 8}}, "output_stride=8"),
        ({"architecture": "resnet50", "model_args": {"global_pool": "max"}}, "global_pool=max"),
    ],
)
def test_other_architectures_are_refused(tmp_path, config, message):
    data = {"input_size": [3, 224, 224], "interpolation": "bicubic"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": data}))
    with pytest.raises(InputError, match=message):
        formats.load_image_tower(str(tmp_path))
