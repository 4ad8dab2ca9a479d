"""Whole models from open_clip's folders: open_clip_config.json, safetensors weights and the tokenizer's files."""

import dataclasses
import re
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline.errors import InputError
from input_pipeline.images.decoding import Preprocessing
from input_pipeline.text import cleaning
from input_pipeline.text.tokenizer import Tokenizer
from lit_jax.formats import hub, layout, perception, timm
from lit_jax.formats.bundle import Bundle
from lit_jax.formats.huggingface import harmless, specs, tokenizer
from lit_jax.formats.huggingface.names import BLOCK
from lit_jax.formats.layout import PATCHES, Layout, Piece, Places, within
from lit_jax.formats.settings import (
    Count,
    Depth,
    Deviation,
    Flag,
    Index,
    Mean,
    Positive,
    Ratio,
    Settings,
    Square,
    Width,
    read_json,
)
from lit_jax.models import sizes
from lit_jax.models.pooling import ProjectionSpec
from lit_jax.models.text import TextSpec
from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.two_tower import HeadSpec, TwoTowerSpec, Weights
from lit_jax.models.vit import ViTSpec

SETTINGS = "open_clip_config.json"
WEIGHTS = "open_clip_model.safetensors"
ANY_WEIGHTS = [WEIGHTS, "open_clip_pytorch_model.bin"]

_BLOCK = {
    "attention_norm": "ln_1",
    **{f"{name}.kernel": "attn.in_proj_weight" for name in ("query", "key", "value")},
    **{f"{name}.bias": "attn.in_proj_bias" for name in ("query", "key", "value")},
    "out": "attn.out_proj",
    "attention_gain": "ls_1.gamma",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "mlp_gain": "ls_2.gamma",
}
_BLOCKS = within(BLOCK, "transformer.resblocks.{i}.", _BLOCK) | {"positions": "positional_embedding"}
_STEM = {"patches": "conv1", "class_token": "class_embedding", "encoder.input_norm": "ln_pre"}
IMAGE = Layout(_BLOCKS | _STEM | {"encoder.output_norm": "ln_post"}, PATCHES)
TEXT = Layout(_BLOCKS | {"tokens": "token_embedding.weight", "encoder.output_norm": "ln_final"})

_TEXT_MODELS = ("bert", "roberta", "xlm-roberta", "mt5")  # of those that open_clip takes from Transformers
# By the value of `clean`.
CLEANINGS = {name.removeprefix("open_clip_"): name for name in cleaning.STEPS if name.startswith("open_clip_")}


class Side(NamedTuple):
    tower: Any  # its spec
    head: HeadSpec
    places: Places  # of the weights of both
    skipped: int = 0  # the unused rows at the start of a text tower's positions, which `places` counts


def is_one(folder: Path) -> bool:
    return (folder / SETTINGS).is_file()


def read_model(folder: Path, weights: bool = True) -> Bundle:
    """Reads a whole model. With `weights=False` only the settings are read, and the weights are empty."""
    with Settings.read(folder / SETTINGS) as both:
        config = both.section("model_cfg")
        config.ignore("init_logit_scale custom_text output_dict")  # custom_text only adds a prefix to weights' names
        embed_dim = config.get("embed_dim", Width)
        quick_gelu = config.get("quick_gelu", Flag, False)
        has_bias = config.get("init_logit_bias", float, None) is not None
        scalar_shape = (1,) if config.get("nonscalar_logit_scale", Flag, False) else ()

        vision = config.section("vision_cfg")
        vision.ignore("patch_dropout output_tokens timm_model_pretrained timm_drop*")
        size = vision.get("image_size", Square, 224)
        if "timm_model_name" in vision:
            image = _timm_image(vision, size, embed_dim)
        else:
            image = _own_image(vision, size, embed_dim, quick_gelu)
        preprocessing, colours = _preprocessing(both.section("preprocess_cfg"), size)

        text_config = config.section("text_cfg")
        text_config.ignore("output_tokens hf_model_pretrained")
        if "hf_model_name" in text_config:
            text, reader = _transformers_text(folder, text_config, embed_dim)
        else:
            text, reader = _own_text(folder, text_config, embed_dim, quick_gelu)

    spec = TwoTowerSpec(dataclasses.replace(image.tower, **colours), text.tower, image.head, text.head, has_bias)
    if not weights:
        return Bundle(spec, {}, preprocessing, reader)

    places = image.places | text.places
    places["logit_scale"] = layout.scalar("log_scale", scalar_shape)
    if has_bias:
        places["logit_bias"] = layout.scalar("logit_bias", scalar_shape)
    ours = perception.in_our_order(spec.image, layout.read(folder, _their_weights(folder), places))
    if text.skipped:
        ours["text.positions"] = ours["text.positions"][text.skipped :]
    return Bundle(spec, ours, preprocessing, reader)


def _their_weights(folder: Path) -> Weights:
    unused = re.compile(r"\.(num_batches_tracked|position_ids|token_type_ids)$|^text\.transformer\.pooler\.")
    found = hub.read_weights(folder, WEIGHTS)
    return {name.removeprefix("text."): x for name, x in found.items() if not unused.search(name)}


def _preprocessing(config: Settings, size: int) -> tuple[Preprocessing, dict[str, Any]]:
    """Returns the preprocessing, and the image tower's `mean` and `std`."""
    config.require(mode="RGB")
    config.ignore("size fill_color")  # open_clip takes the size from the tower
    resizes: dict[str, Any] = {"shortest": "crop", "squash": "squash", "longest": "pad"}
    resize = resizes[config.one_of("resize_mode", resizes, "shortest")]
    if resize == "pad":
        config.one_of("fill_color", [255], 0)
    interpolation = config.one_of("interpolation", ["bicubic", "bilinear"], "bicubic")
    mean = config.get("mean", Mean, sizes.CLIP_MEAN)
    std = config.get("std", Deviation, sizes.CLIP_STD)
    preprocessing = Preprocessing(size, resize, interpolation, crop_rounding="even" if resize == "crop" else "floor")
    return preprocessing, {"mean": tuple(mean), "std": tuple(std)}


def _own_encoder(config: Settings, width: int, heads: int, quick_gelu: bool, **traits: Any) -> TransformerSpec:
    if not heads or width % heads:
        config.refuse("width", f"{heads} heads do not divide it")
    activation: Any = "gelu"
    if quick_gelu:
        activation = "quick_gelu"
    elif config.section("act_kwargs").one_of("approximate", ["none", "tanh"], "none") == "tanh":
        activation = "gelu_tanh"
    mlp_ratio = config.get("mlp_ratio", Ratio, 4)
    return TransformerSpec(
        width,
        config.get("layers", Depth, 12),
        heads,
        max(1, int(width * mlp_ratio)),
        activation=activation,
        norm_epsilon=config.section("norm_kwargs").get("eps", Positive, 1e-5),
        layer_scale=config.get("ls_init_value", float, None) is not None,
        **traits,
    )


def _own_image(config: Settings, size: int, embed_dim: int, quick_gelu: bool) -> Side:
    if isinstance(config.get("layers", Any, 12), list):
        config.refuse("layers", "lit_jax does not have CLIP's modified ResNet")
    config.require(attentional_pool=False, pos_embed_type="learnable")
    patch = config.get("patch_size", Square, 16)
    if patch > size:
        config.refuse("patch_size", f"its images have {size} pixels a side")
    pooling: Any = "first"  # of one token, so it does not matter whether the norm comes before or after
    if config.one_of("pool_type", ["tok", "avg"], "tok") == "tok":
        config.get("final_ln_after_pool", Flag, False)
    else:
        config.require(final_ln_after_pool=False)
        pooling = "mean"

    width = config.get("width", Width, 768)
    heads = width // config.get("head_width", Width, 64)
    input_norm = not config.get("no_ln_pre", Flag, False)
    encoder = _own_encoder(config, width, heads, quick_gelu, input_norm=input_norm)
    spec = ViTSpec(encoder, size, patch, pooling, patch_bias=False, resize_as="timm")
    head = HeadSpec("linear", width, embed_dim)
    return Side(spec, head, IMAGE.places("image", spec, "visual.") | _matrix("visual.proj", "image_head", head))


def _timm_image(config: Settings, size: int, embed_dim: int) -> Side:
    name = config.get("timm_model_name", str)
    arguments = config.section("timm_model_kwargs")
    named = Settings(config.path, {"architecture": name}, "timm_model_name's ")
    spec, table = timm.architecture(named, arguments, arguments.get("img_size", Square, size))
    # Without a timm_proj, timm's own classifier is the projection.
    projection = "" if config.is_null("timm_proj") else "linear"
    known = ["linear", "none", ""] if isinstance(spec, ViTSpec) else ["linear", "none"]
    projection = config.one_of("timm_proj", known, projection)
    linear = projection == "linear"
    if isinstance(spec, ViTSpec):
        spec = _timm_pooling(spec, config, arguments, linear)
    else:
        config.one_of("timm_pool", ["avg", ""] if linear else ["avg"], "avg")

    bias = config.get("timm_proj_bias", Flag, False) and linear
    if projection:
        head = _head(config, "timm_proj", linear, spec.width, embed_dim, bias)
        layer = "visual.head.proj"
    else:
        head = HeadSpec("linear", spec.width, embed_dim, bias=True)
        layer = "visual.trunk.head"
    places = table.places("image", spec, "visual.trunk.")
    return Side(spec, head, places | Layout({"out": layer}).places("image_head", head))


def _timm_pooling(spec: ViTSpec, config: Settings, arguments: Settings, linear: bool) -> ViTSpec:
    """Returns timm's ViT with the pooling that open_clip gives it."""
    poolings: dict[str, Any] = {theirs: ours for ours, theirs in timm.POOLINGS.items()}
    if linear:  # timm builds its own pooling, and timm_pool then replaces it unless it is empty
        built = arguments.one_of("global_pool", poolings, timm.POOLINGS[spec.pooling])
        pooling = config.one_of("timm_pool", [*poolings, ""], "avg") or built
    else:
        built = pooling = config.one_of("timm_pool", poolings, "avg")
    arguments.one_of("fc_norm", [False], built == "avg")
    allowed = [True] if pooling == "token" else [True, False]
    class_token = arguments.one_of("class_token", allowed, spec.class_token)
    return dataclasses.replace(spec, pooling=poolings[pooling], class_token=class_token)


def _own_text(folder: Path, config: Settings, embed_dim: int, quick_gelu: bool) -> tuple[Side, Tokenizer]:
    config.require(text_arch="clip", embed_cls=False, use_pad_mask=False, final_ln_after_pool=False)
    config.ignore("pad_id bos_id")  # only masks read them
    width = config.get("width", Width, 512)
    causal = not config.get("no_causal_mask", Flag, False)
    encoder = _own_encoder(config, width, config.get("heads", Width, 8), quick_gelu)
    reader, pad_id = _tokenizer(folder, config, Settings(config.path, {"model_type": "clip"}))

    poolings: dict[str, Any] = {"argmax": "last", "eos": "last", "last": "last", "first": "first", "avg": "mean"}
    pooling = config.one_of("pool_type", poolings, "argmax")
    pooled_ids = {"argmax": reader.vocabulary.size - 1, "eos": config.get("eos_id", Index, None)}
    if pooling not in pooled_ids:  # the tower reads the padding
        reader = Tokenizer(reader.vocabulary, dataclasses.replace(reader.framing, fill=pad_id))
    elif not causal or reader.framing.end != (pooled_ids[pooling],):
        config.refuse("pool_type", "lit_jax follows that only where a causal tower pools the end token")
    vocab_size = config.get("vocab_size", Count, 49_408)
    spec = TextSpec(encoder, vocab_size, config.get("context_length", Width, 77), poolings[pooling], causal)

    linear = config.one_of("proj_type", ["linear", "none"], "linear") == "linear"
    bias = config.get("proj_bias", Flag, False) and linear
    head = _head(config, "proj_type", linear, width, embed_dim, bias)
    if linear and not bias:
        places = _matrix("text_projection", "text_head", head)
    else:
        places = Layout({"out": "text_projection"}).places("text_head", head)
    return Side(spec, head, TEXT.places("text", spec) | places), reader


def _transformers_text(folder: Path, config: Settings, embed_dim: int) -> tuple[Side, Tokenizer]:
    with _transformers_config(folder, config) as inner:
        inner.ignore(harmless.MODEL)
        kind = inner.one_of("model_type", _TEXT_MODELS)
        stored, table = specs.TEXT_TOWERS[kind](inner)
        skipped = specs.skipped_positions(inner, table)
    reader, _ = _tokenizer(folder, config, inner)
    config.ignore("vocab_size width heads layers")  # the model's own config decides
    poolings: dict[str, Any] = {"mean_pooler": "mean", "cls_last_hidden_state_pooler": "first"}
    stored = dataclasses.replace(stored, pooling=poolings[config.one_of("hf_pooler_type", poolings, "mean_pooler")])
    places = table.places("text", stored, "transformer.")
    if kind == "mt5":  # open_clip keeps only the encoder
        places["transformer.embed_tokens.weight"] = places.pop("transformer.shared.weight")
        places = {name.replace(".encoder.", "."): pieces for name, pieces in places.items()}

    spec = dataclasses.replace(stored, positions=stored.positions - skipped)
    last_layer = "proj"
    if config.one_of("hf_proj_type", ["linear", "mlp"], "mlp") == "mlp":
        hidden = hidden_layer(spec.width, embed_dim)
        shape = hidden.inputs, hidden.outputs
        spec = dataclasses.replace(spec, projections=(hidden,))
        places["proj.0.weight"] = [Piece("text.projections.0.dense.kernel", shape, shape, (1, 0))]
        last_layer = "proj.2"
    head = HeadSpec("linear", spec.width, embed_dim)
    return Side(spec, head, places | Layout({"out": last_layer}).places("text_head", head), skipped), reader


def hidden_layer(width: int, embed_dim: int) -> ProjectionSpec:
    """Returns the first layer of hf_proj_type=mlp. Its second is our linear head."""
    return ProjectionSpec("dense", width, (width + embed_dim) // 2, bias=False, activation="gelu")


def _transformers_config(folder: Path, config: Settings) -> Settings:
    """Returns the config.json of a text tower from Transformers: the folder's own, or else the named model's."""
    name = config.get("hf_model_name", str)
    path = folder / "config.json"
    if Settings.read(path, optional=True).get("model_type", str, "") not in _TEXT_MODELS:  # absent, or a stub
        path = hub.locate(name, weights=False) / "config.json"
    stated = read_json(path)
    inner = Settings(path, stated)
    overrides = config.section("hf_model_config")  # our exports repeat their config.json here
    overrides.ignore("*dropout*")
    for key, value in stated.items():
        if "dropout" not in key:
            overrides.one_of(key, [value], value)
    return inner


def _tokenizer(folder: Path, config: Settings, model: Settings) -> tuple[Tokenizer, int]:
    """Returns the tokenizer and the id that it pads with. open_clip's own is CLIP's, whose files a folder also has."""
    name = config.get("hf_tokenizer_name", str, "")
    source = folder
    if not any((folder / file).is_file() for file in ("tokenizer_config.json", "tokenizer.json", "vocab.json")):
        if not name:
            raise InputError(f"{folder} has no tokenizer. Add the tokenizer.json of openai/clip-vit-base-patch32.")
        source = hub.locate(name, weights=False)
        if (source / "config.json").is_file():  # which decides the class, unless the tokenizer's files do
            model = Settings.read(source / "config.json")
    length = config.get("context_length", Width, 77)
    found = tokenizer.read(source, model, length, most=length)

    pad_id = 0
    if name:
        pad_token = tokenizer.pad_token(source)
        tokens = found.vocabulary.pieces()
        if pad_token in tokens:
            pad_id = tokens.index(pad_token)
    return _with_cleaning(found, config), pad_id


def cleaned_as_in_training(reader: Tokenizer, folder: Path) -> Tokenizer:
    """Gives a tokenizer from Transformers' files open_clip's cleaning, if the folder is open_clip's as well."""
    if not (folder / SETTINGS).is_file():
        return reader
    return _with_cleaning(reader, Settings.read(folder / SETTINGS).section("model_cfg").section("text_cfg"))


def _with_cleaning(reader: Tokenizer, config: Settings) -> Tokenizer:
    usual = "whitespace" if config.get("hf_tokenizer_name", str, "") else "lower"
    clean = config.section("tokenizer_kwargs").one_of("clean", CLEANINGS, usual)
    if reader.framing.cleaning != "none" and clean != "canonicalize":  # SigLIP's tokenizers do more by themselves
        return reader
    return Tokenizer(reader.vocabulary, dataclasses.replace(reader.framing, cleaning=CLEANINGS[clean]))


def _head(config: Settings, key: str, linear: bool, width: int, embed_dim: int, bias: bool) -> HeadSpec:
    if linear:
        return HeadSpec("linear", width, embed_dim, bias)
    if width != embed_dim:
        config.refuse(key, f"the tower is {width} wide, and embed_dim is {embed_dim}")
    return HeadSpec("none", width, embed_dim)


def _matrix(theirs: str, part: str, head: HeadSpec) -> Places:
    """Returns the place of a projection that is a bare parameter, and so is [in, out] like our kernels."""
    shape = head.inputs, head.outputs
    return {theirs: [Piece(f"{part}.out.kernel", shape, shape, (0, 1))]}
