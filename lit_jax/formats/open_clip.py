"""Whole models from open_clip's folders: open_clip_config.json, safetensors weights and the tokenizer's files."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from input_pipeline.errors import InputError
from input_pipeline.images.decoding import Preprocessing
from input_pipeline.text.tokenizer import Tokenizer
from lit_jax.formats import hub, huggingface, layout, timm
from lit_jax.formats.bundle import Bundle
from lit_jax.formats.huggingface import harmless, specs, tokenizer
from lit_jax.formats.huggingface.names import BLOCK
from lit_jax.formats.layout import PATCHES, Layout, Piece, Places, leading_ones, within
from lit_jax.formats.settings import Count, Depth, Deviation, Flag, Index, Mean, Positive, Settings, Square, Width
from lit_jax.models import sizes
from lit_jax.models.pooling import ProjectionSpec
from lit_jax.models.text import TextSpec
from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.two_tower import HeadSpec, TwoTowerSpec
from lit_jax.models.vit import ViTSpec

SETTINGS = "open_clip_config.json"
WEIGHTS = "open_clip_model.safetensors"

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

_POOL = {"probe": "latent", "query": "q", "key": "kv", "value": "kv", "out": "proj", "mlp_norm": "norm"}
TIMM_VIT = Layout(
    timm.VIT.names | within("pool.", "attn_pool.", _POOL | {"up": "mlp.fc1", "down": "mlp.fc2"}),
    timm.VIT.forms | {"pool.probe": leading_ones(2)},
)
_CLEANINGS: dict[str, Any] = {"whitespace": "none", "lower": "lower", "canonicalize": "canonical"}


class Side(NamedTuple):
    tower: Any  # its spec
    head: HeadSpec
    places: Places  # of the weights of both
    skipped: int = 0  # the unused rows at the start of a text tower's positions, which `places` counts


def is_one(folder: Path) -> bool:
    """False for a folder that also has the model in Transformers' files, which are then the ones to read."""
    return (folder / SETTINGS).is_file() and not huggingface.is_whole_model(folder)


def read_model(folder: Path, weights: bool = True) -> Bundle:
    """With `weights=False` only the settings are read, and the weights are empty."""
    with Settings.read(folder / SETTINGS) as both:
        config = both.section("model_cfg")
        width, quick = config.get("embed_dim", Width), config.get("quick_gelu", Flag, False)
        config.ignore("init_logit_scale custom_text output_dict")  # custom_text only adds a prefix to weights' names
        vision, text_config = config.section("vision_cfg"), config.section("text_cfg")
        vision.ignore("patch_dropout output_tokens timm_model_pretrained timm_drop*")
        size = vision.get("image_size", Square, 224)
        image = (_timm_image if "timm_model_name" in vision else _own_image)(vision, size, width, quick)
        text_config.ignore("output_tokens hf_model_pretrained")
        if "hf_model_name" in text_config:
            text, reader = _transformers_text(folder, text_config, width)
        else:
            text, reader = _own_text(folder, text_config, width, quick)
        preprocessing, colours = _preprocessing(both.section("preprocess_cfg"), size)
        biased = config.get("init_logit_bias", float, None) is not None
        scalar = (1,) if config.get("nonscalar_logit_scale", Flag, False) else ()
    spec = TwoTowerSpec(dataclasses.replace(image.tower, **colours), text.tower, image.head, text.head, biased)
    if not weights:
        return Bundle(spec, {}, preprocessing, reader)

    if not (folder / WEIGHTS).is_file():
        raise InputError(
            f"{folder} has no {WEIGHTS}. Pickled weights (.bin, .pt) are never opened: load them in open_clip, "
            "and save the model's state_dict with safetensors.torch.save_file."
        )
    unused = re.compile(r"\.(num_batches_tracked|position_ids|token_type_ids)$|^text\.transformer\.pooler\.")
    found = hub.read_weights(folder, WEIGHTS)
    theirs = {name.removeprefix("text."): x for name, x in found.items() if not unused.search(name)}
    places = image.places | text.places | {"logit_scale": layout.scalar("log_scale", scalar)}
    places |= {"logit_bias": layout.scalar("logit_bias", scalar)} if biased else {}
    ours = layout.read(folder, theirs, places)
    ours = {name: x[text.skipped :] if name == "text.positions" else x for name, x in ours.items()}
    return Bundle(spec, ours, preprocessing, reader)


def _preprocessing(config: Settings, size: int) -> tuple[Preprocessing, dict[str, Any]]:
    """Also the image tower's `mean` and `std`."""
    config.require(mode="RGB")
    config.ignore("size fill_color")  # open_clip takes the size from the tower
    resizes: dict[str, Any] = {"shortest": "crop", "squash": "squash", "longest": "pad"}
    resize = resizes[config.one_of("resize_mode", resizes, "shortest")]
    if resize == "pad":
        config.one_of("fill_color", [255], 0)
    interpolation = config.one_of("interpolation", ["bicubic", "bilinear"], "bicubic")
    mean, std = config.get("mean", Mean, sizes.CLIP_MEAN), config.get("std", Deviation, sizes.CLIP_STD)
    preprocessing = Preprocessing(size, resize, interpolation, crop_rounding="even" if resize == "crop" else "floor")
    return preprocessing, {"mean": tuple(mean), "std": tuple(std)}


def _own_encoder(config: Settings, width: int, heads: int, quick: bool, **traits: Any) -> TransformerSpec:
    if not heads or width % heads:
        config.refuse("width", f"{heads} heads do not divide it")
    tanh = not quick and config.section("act_kwargs").one_of("approximate", ["none", "tanh"], "none") == "tanh"
    return TransformerSpec(
        width,
        config.get("layers", Depth, 12),
        heads,
        max(1, int(width * config.get("mlp_ratio", Annotated[float, Field(gt=0, le=64)], 4))),
        activation="quick_gelu" if quick else "gelu_tanh" if tanh else "gelu",
        norm_epsilon=config.section("norm_kwargs").get("eps", Positive, 1e-5),
        layer_scale=config.get("ls_init_value", float, None) is not None,
        **traits,
    )


def _own_image(config: Settings, size: int, shared: int, quick: bool) -> Side:
    if isinstance(config.get("layers", Any, 12), list):
        config.refuse("layers", "lit_jax does not have CLIP's modified ResNet")
    config.require(attentional_pool=False, pos_embed_type="learnable")
    width, patch = config.get("width", Width, 768), config.get("patch_size", Square, 16)
    if patch > size:
        config.refuse("patch_size", f"its images have {size} pixels a side")
    heads, input_norm = width // config.get("head_width", Width, 64), not config.get("no_ln_pre", Flag, False)
    first = config.one_of("pool_type", ["tok", "avg"], "tok") == "tok"
    config.one_of("final_ln_after_pool", [False, first], False)  # on one token, the order does not matter
    encoder = _own_encoder(config, width, heads, quick, input_norm=input_norm)
    spec = ViTSpec(encoder, size, patch, "first" if first else "mean", patch_bias=False, resize_as="timm")
    head = HeadSpec("linear", width, shared)
    return Side(spec, head, IMAGE.places("image", spec, "visual.") | _matrix("visual.proj", "image_head", head))


def _timm_image(config: Settings, size: int, shared: int, quick: bool) -> Side:
    name, arguments = config.get("timm_model_name", str), config.section("timm_model_kwargs")
    named = Settings(config.path, {"architecture": name.replace("_siglip_", "_")}, "timm_model_name's ")
    spec, table = timm.architecture(named, arguments, arguments.get("img_size", Square, size))
    linear = config.one_of("timm_proj", ["linear", "none"], "linear") == "linear"
    if isinstance(spec, ViTSpec):
        poolings: dict[str, Any] = {"token": "first", "avg": "mean", "map": "attention"}
        # Before a projection, timm builds its own pooling and timm_pool then replaces it.
        built = arguments.one_of("global_pool", poolings, "map" if "_siglip_" in name else "token") if linear else ""
        pooling = config.one_of("timm_pool", [*poolings, *[""] * linear], "avg") or built
        arguments.one_of("fc_norm", [False], (built or pooling) == "avg")
        class_token = arguments.one_of("class_token", [True, pooling == "token"], "_siglip_" not in name)
        spec, table = dataclasses.replace(spec, pooling=poolings[pooling], class_token=class_token), TIMM_VIT
    else:
        config.one_of("timm_pool", ["avg", *[""] * linear], "avg")
    bias = config.get("timm_proj_bias", Flag, False) and linear
    head = _head(config, "timm_proj", linear, spec.width, shared, bias)
    places = table.places("image", spec, "visual.trunk.")
    return Side(spec, head, places | Layout({"out": "visual.head.proj"}).places("image_head", head))


def _own_text(folder: Path, config: Settings, shared: int, quick: bool) -> tuple[Side, Tokenizer]:
    config.require(text_arch="clip", embed_cls=False, use_pad_mask=False, final_ln_after_pool=False)
    config.ignore("pad_id bos_id")  # only masks read them
    width, causal = config.get("width", Width, 512), not config.get("no_causal_mask", Flag, False)
    encoder = _own_encoder(config, width, config.get("heads", Width, 8), quick)
    reader, padding = _tokenizer(folder, config, Settings(config.path, {"model_type": "clip"}))
    poolings: dict[str, Any] = {"argmax": "last", "eos": "last", "last": "last", "first": "first", "avg": "mean"}
    pooling, end = config.one_of("pool_type", poolings, "argmax"), config.get("eos_id", Index, None)
    if pooling in ("argmax", "eos"):
        if not causal or reader.framing.end != (end if pooling == "eos" else reader.vocabulary.size - 1,):
            config.refuse("pool_type", "lit_jax follows that only where a causal tower pools the end token")
    else:  # the tower reads the padding
        reader = Tokenizer(reader.vocabulary, dataclasses.replace(reader.framing, fill=padding))
    tokens, length = config.get("vocab_size", Count, 49_408), config.get("context_length", Width, 77)
    spec = TextSpec(encoder, tokens, length, poolings[pooling], causal)
    linear = config.one_of("proj_type", ["linear", "none"], "linear") == "linear"
    head = _head(config, "proj_type", linear, width, shared, config.get("proj_bias", Flag, False) and linear)
    places = Layout({"out": "text_projection"}).places("text_head", head)
    if linear and not head.bias:
        places = _matrix("text_projection", "text_head", head)
    return Side(spec, head, TEXT.places("text", spec) | places), reader


def _transformers_text(folder: Path, config: Settings, shared: int) -> tuple[Side, Tokenizer]:
    name = config.get("hf_model_name", str)
    source = folder if (folder / "config.json").is_file() else hub.locate(name, weights=False)
    with Settings.read(source / "config.json") as inner:
        inner.ignore(harmless.MODEL)
        stored, table = specs.TEXT_TOWERS[inner.one_of("model_type", ["bert", "roberta", "xlm-roberta", "mt5"])](inner)
        skipped = specs.skipped_positions(inner, table)
    reader, _ = _tokenizer(folder, config, inner)
    config.ignore("vocab_size width heads layers")  # the model's own config decides
    poolings: dict[str, Any] = {"mean_pooler": "mean", "cls_last_hidden_state_pooler": "first"}
    stored = dataclasses.replace(stored, pooling=poolings[config.one_of("hf_pooler_type", poolings, "mean_pooler")])
    places = table.places("text", stored, "transformer.")
    if "transformer.shared.weight" in places:  # open_clip keeps only T5's encoder
        places["transformer.embed_tokens.weight"] = places.pop("transformer.shared.weight")
        places = {name.replace(".encoder.", "."): pieces for name, pieces in places.items()}
    spec, last = dataclasses.replace(stored, positions=stored.positions - skipped), "proj"
    if config.one_of("hf_proj_type", ["linear", "mlp"], "mlp") == "mlp":
        shape = spec.width, (spec.width + shared) // 2
        spec = dataclasses.replace(spec, projections=(ProjectionSpec("dense", *shape, False, "gelu"),))
        places["proj.0.weight"], last = [Piece("text.projections.0.dense.kernel", shape, shape, (1, 0))], "proj.2"
    head = HeadSpec("linear", spec.width, shared)
    return Side(spec, head, places | Layout({"out": last}).places("text_head", head), skipped), reader


def _tokenizer(folder: Path, config: Settings, model: Settings) -> tuple[Tokenizer, int]:
    """The tokenizer and the id that it pads with. open_clip's own one is CLIP's, whose files a folder also has."""
    name, source = config.get("hf_tokenizer_name", str, ""), folder
    if not any((folder / file).is_file() for file in ("tokenizer_config.json", "tokenizer.json", "vocab.json")):
        if not name:
            raise InputError(f"{folder} has no tokenizer. Add the tokenizer.json of openai/clip-vit-base-patch32.")
        source = hub.locate(name, weights=False)
    length = config.get("context_length", Width, 77)
    found = tokenizer.read(source, model, length, most=length)
    clean = config.section("tokenizer_kwargs").one_of("clean", _CLEANINGS, "whitespace")
    cleaning = found.framing.cleaning if clean == "whitespace" else _CLEANINGS[clean]
    pad = tokenizer.pad_token(source) if name else None
    padding = tokens.index(pad) if pad in (tokens := found.vocabulary.pieces()) else 0
    return Tokenizer(found.vocabulary, dataclasses.replace(found.framing, cleaning=cleaning)), padding


def _head(config: Settings, key: str, linear: bool, width: int, shared: int, bias: bool) -> HeadSpec:
    if not linear and width != shared:
        config.refuse(key, f"the tower is {width} wide, and embed_dim is {shared}")
    return HeadSpec("linear" if linear else "none", width, shared, bias)


def _matrix(theirs: str, part: str, head: HeadSpec) -> Places:
    """A projection that is a bare parameter, and so lies as our kernels do."""
    shape = head.inputs, head.outputs
    return {theirs: [Piece(f"{part}.out.kernel", shape, shape, (0, 1))]}
