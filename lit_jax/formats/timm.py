"""Image towers from timm's folders. Their config.json gives only an architecture's name, so its sizes are here."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from input_pipeline.images.decoding import Preprocessing
from lit_jax.formats import hub, perception
from lit_jax.formats.bundle import ImageTower
from lit_jax.formats.huggingface import harmless
from lit_jax.formats.huggingface.names import BIT_UNIT, BLOCK, UNIT, VIT_FORMS
from lit_jax.formats.huggingface.processor import INTERPOLATIONS
from lit_jax.formats.layout import PATCHES, Layout, leading_ones, within
from lit_jax.formats.settings import (
    CropFraction,
    Depth,
    Deviation,
    Flag,
    Mean,
    Ratio,
    Settings,
    Side,
    Square,
    Stages,
    Width,
    whole,
)
from lit_jax.models import sizes
from lit_jax.models.mixer import MixerSpec
from lit_jax.models.resnet import ResNetSpec
from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.vit import ViTSpec

_VIT_BLOCK = {
    "attention_norm": "norm1",
    "query": "attn.qkv",
    "key": "attn.qkv",
    "value": "attn.qkv",
    "out": "attn.proj",
    "attention_gain": "ls1.gamma",
    "mlp_norm": "norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
    "mlp_gain": "ls2.gamma",
}
_POOL = {"probe": "latent", "query": "q", "key": "kv", "value": "kv", "out": "proj", "mlp_norm": "norm"}
VIT = Layout(
    {
        "patches": "patch_embed.proj",
        "class_token": "cls_token",
        "positions": "pos_embed",
        "registers": "reg_token",
        "encoder.input_norm": "norm_pre",
        "encoder.output_norm": "norm",
        **within(BLOCK, "blocks.{i}.", _VIT_BLOCK),
        **within("pool.", "attn_pool.", _POOL | {"up": "mlp.fc1", "down": "mlp.fc2"}),
    },
    VIT_FORMS | {"pool.probe": leading_ones(2)},
    unused=r"head\.",
)

_MIXER_BLOCK = {
    "token_norm": "norm1",
    "token_up": "mlp_tokens.fc1",
    "token_down": "mlp_tokens.fc2",
    "mlp_norm": "norm2",
    "up": "mlp_channels.fc1",
    "down": "mlp_channels.fc2",
}
MIXER = Layout(
    {"patches": "stem.proj", "output_norm": "norm"} | within("blocks.{i}.", "blocks.{i}.", _MIXER_BLOCK),
    PATCHES,
    unused=r"head\.",
)

_UNIT = {"convs.{k}": "conv{K}", "norms.{k}": "bn{K}", "shortcut": "downsample.0", "shortcut_norm": "downsample.1"}
RESNET = Layout(
    {"stem": "conv1", "stem_norm": "bn1"} | within(UNIT, "layer{I}.{j}.", _UNIT),
    unused=r"fc\.|.*\.num_batches_tracked",
)
BIT = Layout(
    {"stem": "stem.conv", "output_norm": "norm"} | within(UNIT, "stages.{i}.blocks.{j}.", BIT_UNIT), unused=r"head\."
)

POOLINGS = {"first": "token", "mean": "avg", "attention": "map"}  # a ViT's, and timm's names for them
_VIT_SIZES = {
    "tiny": sizes.SIZES["Ti"],
    "small": sizes.SIZES["S"],
    "base": sizes.SIZES["B"],
    "large": sizes.SIZES["L"],
    "huge": sizes.SIZES["H"],
    "so400m": sizes.SIZES["So400m"],
    "giantopt": TransformerSpec(width=1536, depth=40, heads=16, mlp_width=6144),
}
_VIT_NAME = (
    r"vit_(?P<size>tiny|small|base|large|huge|(?:so400m|giantopt)(?=.*siglip))_patch(?P<patch>\d\d?)_"
    r"(?:(?P<clip>clip_)(?P<quick_gelu>quickgelu_)?|(?P<siglip>siglip_))?"
    r"(?:\d+|(?P<registers>reg4_)?(?P<dinov2>dinov2))"
    r"(?:_in21k|_dino)?"
)
# The SigLIPs that timm builds with the tanh GELU. The others have the exact one.
_TANH_GELU = r"vit_(base_patch32_siglip|large_patch16_siglip_512|so400m_patch16|giantopt)"
_ACTIVATIONS: list[Any] = ["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]
_HARMLESS = "num_classes num_features label* do_pooling"
_HARMLESS_DATA = """
    tag url file hf_hub_* source architecture custom_load test_* min_input_size fixed_input_size num_classes label*
    pool_size first_conv classifier license description origin_url paper_* notes
"""
_HARMLESS_ARGS = "num_classes dynamic_img_size zero_init_last *drop*_rate weight_init fix_init"


def is_one(folder: Path) -> bool:
    return "architecture" in Settings.read(folder / "config.json", optional=True)


def read_image_tower(folder: Path, weights: bool = True) -> ImageTower:
    """Reads a folder that timm saved, or Transformers' wrapper of timm."""
    with Settings.read(folder / "config.json") as config:
        config.ignore(f"{harmless.MODEL} {_HARMLESS}")
        data = config.section("pretrained_cfg") if "pretrained_cfg" in config else config  # older files are flat
        data.ignore(_HARMLESS_DATA)
        preprocessing = _preprocessing(data)
        args = config.section("model_args")
        args.ignore(_HARMLESS_ARGS)
        args.require(in_chans=3)
        spec, names = architecture(config, args, args.get("img_size", Square, preprocessing.size))
        # Only the architecture's own is read, since another may move a ViT's last norm.
        pooling = POOLINGS[spec.pooling] if isinstance(spec, ViTSpec) else "avg"
        config.require(global_pool=pooling)
        args.require(global_pool=pooling)
        mean = data.get("mean", Mean, sizes.IMAGENET_MEAN)
        std = data.get("std", Deviation, sizes.IMAGENET_STD)
        spec = dataclasses.replace(spec, mean=tuple(mean), std=tuple(std))
    if not weights:
        return ImageTower(spec, {}, preprocessing)
    theirs = dataclasses.replace(names, root="timm_model.").select(hub.read_weights(folder))
    if isinstance(spec, ViTSpec) and np.shape(theirs.get("pos_embed", ())) == (1, spec.grid**2, spec.width):
        theirs["pos_embed"] = np.pad(theirs["pos_embed"], [(0, 0), (spec.class_tokens, 0), (0, 0)])  # no_embed_class
    ours = names.read(folder, theirs, "image", spec)
    return ImageTower(spec, perception.in_our_order(spec, ours), preprocessing)


def _preprocessing(data: Settings) -> Preprocessing:
    shape = data.get("input_size", list[Side], [3, 224, 224])
    if len(shape) != 3 or shape[0] != 3 or shape[1] != shape[2]:
        data.refuse("input_size", "lit_jax's towers take squares in three colours")
    size = shape[1]
    interpolation = data.one_of("interpolation", INTERPOLATIONS.values(), "bicubic")
    resized = max(1, int(size / data.get("crop_pct", CropFraction, 0.875)))
    if data.one_of("crop_mode", ["center", "squash"], "center") == "center":
        return Preprocessing(size, "crop", interpolation, size / resized, crop_rounding="even")
    if resized == size:
        return Preprocessing(size, "squash", interpolation)
    return Preprocessing(size, "squash_crop", interpolation, size / resized, crop_rounding="even")


def architecture(config: Settings, args: Settings, size: int) -> tuple[ViTSpec | MixerSpec | ResNetSpec, Layout]:
    """Returns the tower that timm builds from the name in `config` and from `args`, and its table of weight names."""
    name = config.get("architecture", str).partition(".")[0]  # a tag may follow
    if match := re.fullmatch(_VIT_NAME, name):
        return _vit(match, args, size), VIT
    if name in perception.ARCHITECTURES:
        return perception.read_spec(name, args, size), VIT
    if (match := re.fullmatch(r"mixer_([sbl])(16|32)_224", name)) and size >= int(match[2]):
        return dataclasses.replace(sizes.mixer(match[1].upper(), int(match[2]), size), activation="gelu"), MIXER
    if match := re.fullmatch(r"resnet(18|34|26|50|101|152|200)", name):
        return _resnet(int(match[1]), args), RESNET
    if match := re.fullmatch(r"resnetv2_(50|101|152)x([1-4])_bit", name):
        return sizes.bit(int(match[1]), int(match[2])), BIT
    return config.refuse(
        "architecture",
        "of timm's lit_jax reads those named like vit_base_patch16_224, vit_base_patch16_clip_224, "
        "vit_so400m_patch14_siglip_384, vit_pe_core_base_patch16_224, "
        "vit_small_patch14_dinov2, vit_small_patch14_reg4_dinov2, mixer_b16_224, resnet50 and resnetv2_50x1_bit",
    )


def _resnet(layers: int, args: Settings) -> ResNetSpec:
    spec = sizes.resnet(layers)
    four = Field(min_length=4, max_length=4)
    depths = args.get("layers", Annotated[Stages, four], spec.depths)
    channels = args.get("channels", Annotated[list[Width], four], [64, 128, 256, 512])
    expansion = 4 if spec.bottleneck else 1
    return dataclasses.replace(spec, depths=tuple(depths), widths=tuple(expansion * count for count in channels))


def _vit(name: re.Match[str], args: Settings, size: int) -> ViTSpec:
    base = _VIT_SIZES[name["size"]]
    is_clip = bool(name["clip"])
    width = args.get("embed_dim", Width, base.width)
    input_norm = args.get("pre_norm", Flag, is_clip)
    mlp_ratio = args.get("mlp_ratio", Ratio, 3.7362 if name["size"] == "so400m" else 4)
    activation = "gelu"
    if name["quick_gelu"]:
        activation = "quick_gelu"
    elif re.match(_TANH_GELU, name.string):
        activation = "gelu_tanh"
    encoder = TransformerSpec(
        width=width,
        depth=args.get("depth", Depth, base.depth),
        heads=args.get("num_heads", Width, base.heads),
        mlp_width=max(1, int(width * mlp_ratio)),
        activation=args.one_of("act_layer", _ACTIVATIONS, activation),
        norm_epsilon=1e-5 if is_clip else 1e-6,
        input_norm=input_norm,
        layer_scale=bool(args.get("init_values", float, name["dinov2"])),
        qkv_bias=args.get("qkv_bias", Flag, True),
    )
    patch = args.get("patch_size", Square, int(name["patch"]))
    registers = args.get("reg_tokens", whole(0, 256), 4 if name["registers"] else 0)
    no_embed_class = args.get("no_embed_class", Flag, bool(name["registers"]))
    if registers and not no_embed_class:
        args.refuse("reg_tokens", "lit_jax's registers have no positions, as with no_embed_class")
    if width % encoder.heads:
        args.refuse("num_heads", f"that does not divide the width, {width}")
    if not 0 < patch <= size:
        args.refuse("patch_size", f"its images have {size} pixels a side")
    spec = ViTSpec(encoder, size, patch, patch_bias=not input_norm, resize_as="timm", registers=registers)
    if name["siglip"]:
        return dataclasses.replace(spec, pooling="attention", class_token=False)
    return spec
