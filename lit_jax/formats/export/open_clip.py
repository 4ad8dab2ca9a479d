"""A folder that open_clip, and so CLIP_benchmark, loads as `local-dir:PATH`.

A tower goes into open_clip's own transformer if that can hold it, or else into its wrapper of timm or Transformers.
"""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.io import files
from input_pipeline.text.tokenizer import Tokenizer
from lit_jax.formats import layout, model_folder, perception, timm
from lit_jax.formats.bundle import Bundle, built_in
from lit_jax.formats.export import fast_tokenizer, heads, transformers_towers
from lit_jax.formats.export.settings import require_known
from lit_jax.formats.export.target import Notes, Unrepresentable, require, require_traits
from lit_jax.formats.export.transformers_towers import Config
from lit_jax.formats.layout import Layout
from lit_jax.formats.open_clip import CLEANINGS, IMAGE, SETTINGS, TEXT, WEIGHTS, hidden_layer
from lit_jax.models import sizes
from lit_jax.models.mixer import MixerSpec
from lit_jax.models.perception import PerceptionSpec
from lit_jax.models.resnet import ResNetSpec
from lit_jax.models.text import TextSpec
from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.two_tower import Weights
from lit_jax.models.vit import ViTSpec

log = logging.getLogger(__name__)

USAGE = """```python
import json

import open_clip
import torch
from PIL import Image

folder = "."  # this code needs no network
with open(f"{folder}/open_clip_config.json") as file:
    text_cfg = json.load(file)["model_cfg"]["text_cfg"]
if "hf_model_name" in text_cfg:
    text_cfg["hf_model_name"] = folder
model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{folder}", text_cfg=text_cfg)
tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")

with torch.inference_mode():
    images = model.eval().encode_image(preprocess(Image.open("photo.jpg"))[None], normalize=True)
    texts = model.encode_text(tokenizer(["a dog on a beach", "a cat"]), normalize=True)
    probabilities = (model.logit_scale.exp() * images @ texts.T).softmax(dim=1)
```"""


# open_clip takes a BERT's or T5's config from a path or a hub id, and not from the folder that it loads. A path would
# be private, and wrong after a move. So we name a public model of the same class, and override its settings with ours.
_PUBLIC_CONFIGS = {"bert": "google-bert/bert-base-uncased", "mt5": "google/mt5-small"}


class Tower(NamedTuple):
    config: Config
    weights: Callable[[], Weights]
    transformers_config: Config | None = None


def check(model: Bundle) -> None:
    _towers(model)


def write(model: Bundle, folder: Path, hub_id: str | None) -> Notes:
    image, text, quick_gelu = _towers(model)
    text_config: Config = text.config | {"context_length": model.tokenizer.framing.max_tokens}
    text_config["hf_tokenizer_name"] = hub_id or "."  # under local-dir:, open_clip reads the folder's own
    tokenizer = model.tokenizer
    for clean, cleaning in CLEANINGS.items():
        if cleaning == model.tokenizer.framing.cleaning:  # open_clip does it, so tokenizer.json need not
            text_config["tokenizer_kwargs"] = {"clean": clean}
            tokenizer = Tokenizer(tokenizer.vocabulary, dataclasses.replace(tokenizer.framing, cleaning="none"))
    if text.transformers_config:
        text_config["hf_model_name"] = hub_id or _PUBLIC_CONFIGS[text.transformers_config["model_type"]]
        text_config["hf_model_config"] = text.transformers_config
        files.write_json(folder / "config.json", text.transformers_config)
    config = {
        "embed_dim": model.spec.text_head.outputs,
        "custom_text": True,
        "quick_gelu": quick_gelu,
        "vision_cfg": image.config | {"image_size": model.preprocessing.size},
        "text_cfg": text_config,
    }
    weights = image.weights() | text.weights() | {"logit_scale": model.weights["log_scale"]}
    if model.spec.logit_bias:
        weights["logit_bias"] = model.weights["logit_bias"]
        config["init_logit_bias"] = float(model.weights["logit_bias"])
    files.write_json(folder / SETTINGS, {"model_cfg": config, "preprocess_cfg": _preprocessing(model)})
    model_folder.save_weights(weights, folder / WEIGHTS, {"format": "pt"})
    fast_tokenizer.write(tokenizer, folder)

    notice = _how_to_load(hub_id, text_config.get("hf_model_name"))
    if model.preprocessing.resize == "crop" and model.preprocessing.crop_rounding != "even":
        caveat = "open_clip rounds a crop's centre in another way: for some images it lies one pixel further on."
        log.warning("%s", caveat)
        notice += f" {caveat}"
    return Notes(notice)


def _how_to_load(hub_id: str | None, config_source: str | None) -> str:
    if hub_id:
        return f"open_clip loads this model and its tokenizer as `hf-hub:{hub_id}`."
    notice = "open_clip loads this folder, wherever it is, as `local-dir:PATH`."
    if config_source:
        notice += f" It then fetches the `config.json` of {config_source}, which the code below does without."
    return f"{notice} After uploading it, put its hub id in `hf_tokenizer_name` in `open_clip_config.json`."


def _towers(model: Bundle) -> tuple[Tower, Tower, bool]:
    """Returns the image tower, the text tower and `quick_gelu`, one switch for both of open_clip's own towers."""
    _require_known(model)
    fast_tokenizer.check(model.tokenizer)
    _preprocessing(model)
    text_encoder = built_in(model.spec.text).encoder
    text_is_wrapped = _is_wrapped(text_encoder)
    text = _transformers_text(model) if text_is_wrapped else _own_text(model)
    text_is_quick = text_encoder.activation == "quick_gelu"

    image = model.spec.image
    if isinstance(image, ViTSpec) and _suits_own_vit(image):
        image_is_quick = image.encoder.activation == "quick_gelu"
        if text_is_wrapped or image_is_quick == text_is_quick:
            return _own_image(model, image), text, image_is_quick
    return _timm_image(model), text, text_is_quick


def _require_known(model: Bundle) -> None:
    """Lets through two things that no other format holds: Perception Encoder, and a text tower's MLP."""
    spec = model.spec
    if isinstance(spec.image, PerceptionSpec):
        shared = {field.name: getattr(spec.image, field.name) for field in dataclasses.fields(ViTSpec)}
        shared |= {"kind": "vit", "encoder": dataclasses.replace(spec.image.encoder, rotary_base=0.0)}
        spec = dataclasses.replace(spec, image=ViTSpec(**shared))
    require_known(spec, unchecked=["text.projections"] if _has_text_mlp(model) else [])


def _is_wrapped(text: TransformerSpec) -> bool:
    """Tells whether a text tower is a BERT or T5, which open_clip takes from Transformers."""
    return text.post_norm or text.relative_buckets > 0


def _has_text_mlp(model: Bundle) -> bool:
    """Tells whether the text tower's projection and head together are open_clip's hf_proj_type=mlp."""
    text = model.spec.text
    head = model.spec.text_head
    if not isinstance(text, TextSpec) or not _is_wrapped(text.encoder) or head.bias:
        return False
    return text.projections == (hidden_layer(text.encoder.width, head.outputs),)


def _suits_own_vit(spec: ViTSpec) -> bool:
    if isinstance(spec, PerceptionSpec) or not spec.class_token or spec.pooling == "attention":
        return False
    return spec.encoder.qkv_bias and "gelu" in spec.encoder.activation


def _preprocessing(model: Bundle) -> Config:
    images = model.preprocessing
    tower: Any = model.spec.image
    require_known(images, "preprocessing")
    require(images.resize != "squash_crop", "it has preprocessing.resize=squash_crop")
    require(images.interpolation in ("bilinear", "bicubic"), f"it resizes with {images.interpolation}")
    require(
        images.resize != "crop" or round(images.size / images.crop_share) == images.size,
        "it crops a margin off images, and open_clip cannot (with --config.image.resize=squash it would not)",
    )
    return {
        "mean": tower.mean,
        "std": tower.std,
        "interpolation": images.interpolation,
        "resize_mode": {"squash": "squash", "crop": "shortest", "pad": "longest"}[images.resize],
        "fill_color": 255,
    }


def _mlp_ratio(encoder: TransformerSpec) -> float:
    """Returns the MLP's width as a ratio. open_clip takes int(width * ratio), so a fractional one is nudged up."""
    if encoder.mlp_width % encoder.width:
        return (encoder.mlp_width + 0.5) / encoder.width
    return encoder.mlp_width / encoder.width


def _own_encoder(side: str, encoder: TransformerSpec, *free: str) -> Config:
    require_traits(side, encoder, "activation", "norm_epsilon", "layer_scale", *free)
    require("gelu" in encoder.activation, f"its {side} tower has activation={encoder.activation}, not a GELU")
    return {
        "width": encoder.width,
        "layers": encoder.depth,
        "mlp_ratio": _mlp_ratio(encoder),
        "ls_init_value": 1.0 if encoder.layer_scale else None,
        "act_kwargs": {"approximate": "tanh"} if encoder.activation == "gelu_tanh" else None,
        "norm_kwargs": {"eps": encoder.norm_epsilon},
    }


def _own_image(model: Bundle, spec: ViTSpec) -> Tower:
    def weights() -> Weights:
        ours, kernel = heads.without_bias(model, "image")
        theirs = layout.write(ours, IMAGE.places("image", spec, "visual.")) | {"visual.proj": kernel}
        if spec.patch_bias:  # its convolution has none, so the patches' positions carry ours
            positions = np.array(ours["image.positions"])
            positions[1:] += theirs.pop("visual.conv1.bias")
            theirs["visual.positional_embedding"] = positions
        return theirs

    config = {
        "head_width": spec.encoder.head_width,
        "patch_size": spec.patch,
        "no_ln_pre": not spec.encoder.input_norm,
        "pool_type": "tok" if spec.pooling == "first" else "avg",
    }
    return Tower(_own_encoder("image", spec.encoder, "input_norm") | config, weights)


def _own_text(model: Bundle) -> Tower:
    spec = built_in(model.spec.text)
    framing = model.tokenizer.framing

    def weights() -> Weights:
        theirs = layout.write(model.weights, TEXT.places("text", spec, "text."))
        kernel, bias = heads.linear(model, "text")
        theirs["text.positional_embedding"] = theirs["text.positional_embedding"][: framing.max_tokens]
        return theirs | {"text.text_projection.weight": kernel.T, "text.text_projection.bias": bias}

    config = {"vocab_size": spec.vocab_size, "heads": spec.encoder.heads, "no_causal_mask": not spec.causal}
    if framing.fill is None:
        ends = spec.causal and spec.pooling == "last" and len(framing.end) == 1
        require(ends, "its text tower masks padding, and does not pool an end token as CLIP's does")
        pooling = {"pool_type": "eos", "eos_id": framing.end[0]}
    else:
        pooling = {"pool_type": spec.pooling.replace("mean", "avg")}
    return Tower(_own_encoder("text", spec.encoder) | config | pooling | {"proj_bias": True}, weights)


def _transformers_text(model: Bundle) -> Tower:
    spec = dataclasses.replace(built_in(model.spec.text), projections=())
    has_mlp = _has_text_mlp(model)
    config, table = transformers_towers.text_tower(spec, model.tokenizer)
    is_t5 = config["model_type"] == "mt5"
    require(spec.pooling != "last", "its text tower has last pooling, where open_clip's BERT and T5 have first or mean")
    require(not is_t5 or not heads.has_bias(model, "text"), "the head of its T5 has a bias")
    require(config["pad_token_id"] not in model.tokenizer.framing.end, "its vocabulary has no token to pad with")

    def weights() -> Weights:
        ours, kernel = heads.without_bias(model, "text")
        theirs = transformers_towers.text_weights(spec, ours, table, "")
        if is_t5:  # open_clip keeps only the encoder
            theirs = layout.under("encoder.", theirs) | {"embed_tokens.weight": theirs["shared.weight"]}
        theirs = {f"text.transformer.{name}": x for name, x in theirs.items()}
        if has_mlp:
            hidden = np.asarray(ours["text.projections.0.dense.kernel"])
            return theirs | {"text.proj.0.weight": hidden.T, "text.proj.2.weight": kernel.T}
        return theirs | {"text.proj.weight": kernel.T}

    pooler = "mean_pooler" if spec.pooling == "mean" else "cls_last_hidden_state_pooler"
    projection = "mlp" if has_mlp else "linear"
    return Tower({"hf_pooler_type": pooler, "hf_proj_type": projection, "hf_model_pretrained": False}, weights, config)


def _timm_image(model: Bundle) -> Tower:
    spec: Any = model.spec.image
    describe: Any = {"vit": _vit, "perception": _perception, "mixer": _mixer, "resnet": _resnet, "bit": _bit}[spec.kind]
    name, arguments, table = describe(spec)

    def weights() -> Weights:
        ours = perception.in_timms_order(spec, model.weights)
        theirs = layout.write(ours, table.places("image", spec, "visual.trunk."))
        kernel, bias = heads.linear(model, "image")
        return theirs | {"visual.head.proj.weight": kernel.T, "visual.head.proj.bias": bias}

    pooling = timm.POOLINGS[spec.pooling] if isinstance(spec, PerceptionSpec) else ""  # "" keeps the tower's own
    head = {"timm_pool": pooling, "timm_proj": "linear", "timm_proj_bias": True}
    return Tower({"timm_model_name": name, "timm_model_kwargs": arguments} | head, weights)


def _vit(spec: ViTSpec) -> tuple[str, Config, Layout]:
    encoder = spec.encoder
    names = {1e-6: "vit_base_patch16_224", 1e-5: "vit_base_patch16_clip_224"}  # no argument sets the norms' epsilon
    require_traits("image", encoder, "activation", "layer_scale", "qkv_bias", "input_norm", "norm_epsilon")
    require(encoder.norm_epsilon in names, f"its image tower has norm_epsilon={encoder.norm_epsilon}")
    require(spec.patch_bias != encoder.input_norm, "its image tower's stem is neither ViT's nor CLIP's")
    arguments = {
        "act_layer": encoder.activation,
        "qkv_bias": encoder.qkv_bias,
        "pre_norm": encoder.input_norm,
        "init_values": 1.0 if encoder.layer_scale else None,
        "global_pool": timm.POOLINGS[spec.pooling],
        "fc_norm": False,
    }
    return names[encoder.norm_epsilon], _vit_sizes(spec) | arguments, timm.VIT


def _perception(spec: PerceptionSpec) -> tuple[str, Config, Layout]:
    require_traits("image", spec.encoder, **perception.TRAITS)
    require(not spec.patch_bias, "its patches have a bias")
    arguments = {
        "ref_feat_shape": [spec.rotary_grid, spec.rotary_grid],
        "rope_grid_offset": spec.rotary_offset,
        "attn_pool_num_heads": spec.pool_heads,
        "attn_pool_mlp_ratio": _mlp_ratio(spec.pool_sizes),
    }
    return "vit_pe_core_base_patch16_224", _vit_sizes(spec) | arguments, timm.VIT


def _vit_sizes(spec: ViTSpec) -> Config:
    return {
        "img_size": spec.size,
        "patch_size": spec.patch,
        "embed_dim": spec.encoder.width,
        "depth": spec.encoder.depth,
        "num_heads": spec.encoder.heads,
        "mlp_ratio": _mlp_ratio(spec.encoder),
        "class_token": spec.class_token,
    }


def _resnet(spec: ResNetSpec) -> tuple[str, Config, Layout]:
    require(spec.stem_width == 64, f"its ResNet's stem is {spec.stem_width} wide, and timm's 64")
    if spec.bottleneck:
        return "resnet50", {"layers": spec.depths, "channels": [width // 4 for width in spec.widths]}, timm.RESNET
    return "resnet18", {"layers": spec.depths, "channels": spec.widths}, timm.RESNET


def _bit(spec: ResNetSpec) -> tuple[str, Config, Layout]:
    for depth, factor in ((50, 1), (50, 3), (101, 1), (101, 3), (152, 2), (152, 4)):
        if dataclasses.replace(sizes.bit(depth, factor), mean=spec.mean, std=spec.std) == spec:
            return f"resnetv2_{depth}x{factor}_bit", {}, timm.BIT
    raise Unrepresentable("timm has no BiT of its size and normalisation")


def _mixer(spec: MixerSpec) -> tuple[str, Config, Layout]:
    for size in "SBL":
        named = dataclasses.replace(sizes.mixer(size, spec.patch, spec.size), mean=spec.mean, std=spec.std)
        if spec.patch in (16, 32) and dataclasses.replace(named, activation="gelu") == spec:
            return f"mixer_{size.lower()}{spec.patch}_224", {"img_size": spec.size}, timm.MIXER
    raise Unrepresentable("timm has no Mixer of its size and activation")
