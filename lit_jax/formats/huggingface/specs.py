"""Transformers' config.json -> a tower's spec and the table of its weights' names.

A default here is Transformers' own, since a file may leave out whatever equals it.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

from lit_jax.formats.huggingface import harmless, names
from lit_jax.formats.layout import Layout
from lit_jax.formats.settings import Count, Depth, Flag, Index, Positive, Settings, Square, Stages, Width, whole
from lit_jax.models.resnet import ResNetSpec
from lit_jax.models.text import TextSpec
from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.vit import ViTSpec

WHOLE_MODELS = ("clip", "metaclip_2", "siglip")
ACTIVATIONS: dict[str, Any] = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh", "gelu_pytorch_tanh"], "gelu_tanh"),
    **dict.fromkeys(["swish", "silu"], "silu"),
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}

# Our field -> (its key, its default).
_BERT: dict[str, tuple[str, Any]] = {
    "width": ("hidden_size", 768),
    "depth": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "mlp_width": ("intermediate_size", 3072),
    "activation": ("hidden_act", "gelu"),
    "norm_epsilon": ("layer_norm_eps", 1e-12),
}
_DISTILBERT = {
    "width": ("dim", 768),
    "depth": ("n_layers", 6),
    "heads": ("n_heads", 12),
    "mlp_width": ("hidden_dim", 3072),
    "activation": ("activation", "gelu"),
}
_T5 = {
    "width": ("d_model", 512),
    "depth": ("num_layers", 6),
    "heads": ("num_heads", 8),
    "mlp_width": ("d_ff", 2048),
    "norm_epsilon": ("layer_norm_epsilon", 1e-6),
}
_MODERNBERT = _BERT | {"activation": ("hidden_activation", "gelu"), "norm_epsilon": ("norm_eps", 1e-5)}
_CLIP: dict[str, Any] = {"activation": "quick_gelu", "norm_epsilon": 1e-5}
_SIGLIP: dict[str, Any] = {"activation": "gelu_pytorch_tanh", "norm_epsilon": 1e-6}


def _sizes(config: Settings, keys: dict[str, tuple[str, Any]] = _BERT, **defaults: Any) -> dict[str, Any]:
    """Reads the fields of a `TransformerSpec` that every architecture states."""
    found = {}
    for field, (key, default) in keys.items():
        default = defaults.get(field, default)
        if field == "activation":
            found[field] = ACTIVATIONS[config.one_of(key, ACTIVATIONS, default)]
        else:
            kind = {"depth": Depth, "norm_epsilon": Positive}.get(field, Width)
            found[field] = config.get(key, kind, default)
            alias, _ = _BERT[field]  # Transformers also takes BERT's names for the sizes
            if alias != key and field != "norm_epsilon":
                found[field] = config.get(alias, kind, found[field])
    if keys is not _T5 and found["width"] % found["heads"]:
        config.refuse(keys["heads"][0], f"that does not divide the width, {found['width']}")
    return found


def _patches(config: Settings, encoder: TransformerSpec, patch: int, **traits: Any) -> ViTSpec:
    config.require(num_channels=3)
    spec = ViTSpec(encoder, config.get("image_size", Square, 224), config.get("patch_size", Square, patch), **traits)
    if not spec.grid:
        config.refuse("patch_size", f"its images have only {spec.size} pixels a side")
    return spec


def _without_bias(config: Settings, **keys: tuple[str, bool]) -> Any:
    """Returns the layers that have no bias. `keys` gives each layer's key, and that key's default."""
    return tuple(layer for layer, (key, default) in keys.items() if not config.get(key, Flag, default))


def _check_rotary(config: Settings, encoder: TransformerSpec, axes: int) -> None:
    if encoder.head_width % (2 * axes):
        config.refuse("num_attention_heads", f"rotary positions need a head's width to be a multiple of {2 * axes}")


def _vit(config: Settings) -> tuple[ViTSpec, Layout]:
    encoder = TransformerSpec(**_sizes(config), qkv_bias=config.get("qkv_bias", Flag, True))
    return _patches(config, encoder, 16), names.VIT


def gated_mlp_width(plain_width: int) -> int:
    """Returns the width of DINOv2's gated MLP: two thirds of a plain one's, rounded up to a multiple of 8."""
    return 8 * math.ceil(2 * plain_width // 3 / 8)


def _dinov2(config: Settings) -> tuple[ViTSpec, Layout]:
    sizes = _sizes(config, norm_epsilon=1e-6)
    gated = config.get("use_swiglu_ffn", Flag, False)
    sizes["mlp_width"] = int(sizes["width"] * config.get("mlp_ratio", Positive, 4))
    if not 2 <= sizes["mlp_width"] <= 1 << 16:
        config.refuse("mlp_ratio", "no MLP is that wide")
    if gated:
        sizes |= {"mlp_width": gated_mlp_width(sizes["mlp_width"]), "activation": "silu"}
    encoder = TransformerSpec(**sizes, layer_scale=True, gated_mlp=gated, qkv_bias=config.get("qkv_bias", Flag, True))
    table = names.GATED_DINOV2 if gated else names.DINOV2
    if config.get("model_type", str) == "dinov2":
        return _patches(config, encoder, 14), table
    config.require(interpolate_antialias=True, interpolate_offset=0)  # which is timm's rule
    registers = config.get("num_register_tokens", whole(0, 256), 4)
    spec = _patches(config, encoder, 16, resize_as="timm", registers=registers)
    return spec, dataclasses.replace(table, root="dinov2_with_registers.")


def _dinov3(config: Settings) -> tuple[ViTSpec, Layout]:
    biases = {layer: (f"{layer}_bias", layer != "key") for layer in ("query", "key", "value", "mlp")}
    encoder = TransformerSpec(
        **_sizes(config, width=384, heads=6, mlp_width=1536, norm_epsilon=1e-5),
        layer_scale=True,
        gated_mlp=config.get("use_gated_mlp", Flag, False),
        without_bias=_without_bias(config, **biases, out=("proj_bias", True)),
        rotary_base=config.get("rope_theta", Positive, 100.0),
    )
    _check_rotary(config, encoder, axes=2)
    registers = config.get("num_register_tokens", whole(0, 256), 0)
    return _patches(config, encoder, 16, registers=registers), names.DINOV3


def _clip_image(config: Settings) -> tuple[ViTSpec, Layout]:
    config = _tower(config, "vision")
    encoder = TransformerSpec(**_sizes(config, **_CLIP), input_norm=True)
    return _patches(config, encoder, 32, patch_bias=False), names.CLIP_IMAGE


def _siglip_image(config: Settings) -> tuple[ViTSpec, Layout]:
    config = _tower(config, "vision")
    pooling = "attention" if config.get("vision_use_head", Flag, True) else "mean"
    encoder = TransformerSpec(**_sizes(config, **_SIGLIP))
    return _patches(config, encoder, 16, pooling=pooling, class_token=False), names.CLIP_IMAGE


def _stages(config: Settings, factor: int = 1) -> tuple[Any, Any, int]:
    config.require(hidden_act="relu", num_channels=3)
    depths = config.get("depths", Stages, [3, 4, 6, 3])
    widths = config.get("hidden_sizes", list[whole(4, 1 << 16)], [256, 512, 1024, 2048])  # type: ignore[misc,valid-type]
    if len(depths) != len(widths):
        config.refuse("hidden_sizes", f"depths gives {len(depths)} stages")
    return tuple(depths), tuple(width * factor for width in widths), config.get("embedding_size", Width, 64)


def _resnet(config: Settings) -> tuple[ResNetSpec, Layout]:
    config.require(downsample_in_first_stage=False, downsample_in_bottleneck=False)
    bottleneck = config.one_of("layer_type", ["basic", "bottleneck"], "bottleneck") == "bottleneck"
    return ResNetSpec(*_stages(config), bottleneck), names.RESNET


def _bit(config: Settings) -> tuple[ResNetSpec, Layout]:
    config.require(layer_type="preactivation", output_stride=32, global_padding=None, embedding_dynamic_padding=False)
    stages = _stages(config, config.get("width_factor", whole(1, 16), 1))
    spec = ResNetSpec(*stages, groups=config.get("num_groups", Width, 32), kind="bit")
    if any(width % spec.groups for width in (spec.stem_width, *(width // 4 for width in spec.widths))):
        config.refuse("num_groups", "that does not divide every layer's channels")
    return spec, names.BIT


def _text(config: Settings, encoder: TransformerSpec, vocab_size: int, positions: int, **traits: Any) -> TextSpec:
    positions = config.get("max_position_embeddings", Count, positions)
    return TextSpec(encoder, config.get("vocab_size", Count, vocab_size), positions, **traits)


def _bert(config: Settings) -> tuple[TextSpec, Layout]:
    kind = config.get("model_type", str)
    config.require(position_embedding_type="absolute", add_cross_attention=False)
    encoder = TransformerSpec(**_sizes(config), post_norm=True, input_norm=True)
    config.require(embedding_size=encoder.width)
    traits = {"causal": config.get("is_decoder", Flag, False), "segments": config.get("type_vocab_size", Width, 2)}
    vocab_size = 50_265 if kind == "roberta" else 30_522
    table = names.BERT if kind == "bert" else names.ROBERTA
    return _text(config, encoder, vocab_size, 512, pooling="first", **traits), table


def _distilbert(config: Settings) -> tuple[TextSpec, Layout]:
    encoder = TransformerSpec(**_sizes(config, _DISTILBERT), norm_epsilon=1e-12, post_norm=True, input_norm=True)
    return _text(config, encoder, 30_522, 512, pooling="first"), names.DISTILBERT


def _mpnet(config: Settings) -> tuple[TextSpec, Layout]:
    config.require(relative_attention_num_buckets=32)  # Transformers uses 32 whatever the file says
    encoder = TransformerSpec(**_sizes(config), post_norm=True, input_norm=True, relative_buckets=32)
    return _text(config, encoder, 30_527, 512, pooling="first"), names.MPNET


def _modernbert(config: Settings) -> tuple[TextSpec, Layout]:
    config.ignore("layer_norm_eps position_embedding_type max_position_embeddings masked_prediction")  # never read
    config.require(is_causal=False, causal_mask=False)
    sizes = _sizes(config, _MODERNBERT, depth=22, mlp_width=1152)
    every = config.get("global_attn_every_n_layers", Count, 3)
    usual = ["sliding_attention" if block % every else "full_attention" for block in range(sizes["depth"])]
    blocks = config.get("layer_types", list[Literal["sliding_attention", "full_attention"]], usual)
    if len(blocks) != len(usual):
        config.refuse("layer_types", f"there are {len(usual)} layers")
    rotary = config.section("rope_parameters")
    global_base = _rotary_base(rotary.section("full_attention"), config.get("global_rope_theta", Positive, 160_000.0))
    local_base = _rotary_base(rotary.section("sliding_attention"), config.get("local_rope_theta", Positive, 10_000.0))
    biases = dict.fromkeys(["query", "key", "value", "out"], ("attention_bias", False))
    encoder = TransformerSpec(
        **sizes,
        input_norm=True,
        gated_mlp=True,
        without_bias=_without_bias(config, **biases, mlp=("mlp_bias", False), norm=("norm_bias", False)),
        rotary_base=global_base,
        local_blocks=tuple(block for block, kind in enumerate(blocks) if kind == "sliding_attention"),
        window=config.get("sliding_window", Index, config.get("local_attention", Index, 128) // 2),
        local_rotary_base=local_base,
        first_attention_norm=False,
    )
    _check_rotary(config, encoder, axes=1)
    return TextSpec(encoder, config.get("vocab_size", Count, 50_368), 0, "first"), names.MODERNBERT


def _rotary_base(parameters: Settings, default: float) -> float:
    parameters.require(rope_type="default")
    return float(parameters.get("rope_theta", Positive, default))


def _t5(config: Settings) -> tuple[TextSpec, Layout]:
    config.ignore("is_decoder")
    if config.get("model_type", str) == "mt5":
        sizes = _sizes(config, _T5, depth=8, heads=6, mlp_width=1024)
        usual_mlp, usual_vocab_size = "gated-gelu", 250_112
    else:
        sizes = _sizes(config, _T5)
        usual_mlp, usual_vocab_size = "relu", 32_128
    mlps = [*ACTIVATIONS, *(f"gated-{name}" for name in ACTIVATIONS)]
    mlp = config.one_of("feed_forward_proj", mlps, usual_mlp)
    activation = "gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-")
    buckets = config.get("relative_attention_num_buckets", whole(4, 256), 32)
    encoder = TransformerSpec(
        **sizes,
        activation=ACTIVATIONS[config.one_of("dense_act_fn", ACTIVATIONS, activation)],
        gated_mlp=config.get("is_gated_act", Flag, mlp.startswith("gated")),
        qkv_bias=False,
        other_biases=False,
        rms_norm=True,
        scaled_logits=False,
        attention_width=sizes["heads"] * config.get("d_kv", Width, 64),
        relative_buckets=buckets,
        relative_reach=config.get("relative_attention_max_distance", whole(buckets // 4 + 1, 1 << 24), 128),
    )
    spec = TextSpec(encoder, config.get("vocab_size", Count, usual_vocab_size), 0, "mean")
    return spec, names.GATED_T5 if encoder.gated_mlp else names.T5


def _clip_text(config: Settings) -> tuple[TextSpec, Layout]:
    config = _tower(config, "text")
    encoder = TransformerSpec(**_sizes(config, width=512, heads=8, mlp_width=2048, **_CLIP))
    return _text(config, encoder, 49_408, 77, pooling="last", causal=True), names.CLIP_TEXT


def _siglip_text(config: Settings) -> tuple[TextSpec, Layout]:
    config = _tower(config, "text")
    encoder = TransformerSpec(**_sizes(config, **_SIGLIP))
    return _text(config, encoder, 32_000, 64, pooling="last"), names.CLIP_TEXT


def _tower(config: Settings, side: str) -> Settings:
    """Returns one tower's settings, from a whole model's or its own."""
    if config.get("model_type", str) in WHOLE_MODELS:
        config.ignore("text_config* vision_config*")
        older_key = f"{side}_config_dict"
        config = config.section(older_key if older_key in config else f"{side}_config")
    config.ignore(f"{harmless.MODEL} is_decoder add_cross_attention")  # older files list these for every model
    return config


def skipped_positions(config: Settings, table: Layout) -> int:
    """Counts the unused rows at the start of the position table. RoBERTa and MPNet start after padding's id."""
    if table is names.ROBERTA:
        return int(config.get("pad_token_id", Index, 1)) + 1
    if table is names.MPNET:
        return 2
    return 0


IMAGE_TOWERS: dict[str, Callable[[Settings], tuple[ViTSpec | ResNetSpec, Layout]]] = {
    "vit": _vit,
    "dinov2": _dinov2,
    "dinov2_with_registers": _dinov2,
    "dinov3_vit": _dinov3,
    "resnet": _resnet,
    "bit": _bit,
    "clip": _clip_image,
    "clip_vision_model": _clip_image,
    "metaclip_2": _clip_image,
    "metaclip_2_vision_model": _clip_image,
    "siglip": _siglip_image,
    "siglip_vision_model": _siglip_image,
}
TEXT_TOWERS: dict[str, Callable[[Settings], tuple[TextSpec, Layout]]] = {
    "bert": _bert,
    "roberta": _bert,
    "xlm-roberta": _bert,
    "distilbert": _distilbert,
    "mpnet": _mpnet,
    "modernbert": _modernbert,
    "t5": _t5,
    "mt5": _t5,
    "clip": _clip_text,
    "clip_text_model": _clip_text,
    "metaclip_2": _clip_text,
    "metaclip_2_text_model": _clip_text,
    "siglip": _siglip_text,
    "siglip_text_model": _siglip_text,
}
