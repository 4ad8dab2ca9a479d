"""A tower's spec -> the config of the Transformers model that equals it, and the table of its weights' names."""

import logging
from typing import Any

import numpy as np

from input_pipeline.text.tokenizer import Tokenizer
from lit_jax.formats import layout
from lit_jax.formats.bundle import Bundle
from lit_jax.formats.export import fast_tokenizer
from lit_jax.formats.export.settings import require_known
from lit_jax.formats.export.target import Unrepresentable, require, require_traits
from lit_jax.formats.huggingface import names
from lit_jax.formats.layout import Layout
from lit_jax.models.text import TextSpec
from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.two_tower import Weights
from lit_jax.models.vit import ViTSpec

log = logging.getLogger(__name__)

Config = dict[str, Any]


def image_tower(model: Bundle) -> tuple[Config, Layout]:
    """The config and weight names of a Transformers model whose `pooler_output` is the image tower's features."""
    spec = model.spec.image
    require_known(spec, "image")
    require_known(model.preprocessing, "preprocessing")
    require(model.preprocessing.resize != "pad", "it pads images, which Transformers' image processor does not")
    if not isinstance(spec, ViTSpec):
        raise Unrepresentable(f"its image tower is a {spec.kind}, not a ViT")
    encoder, shape = spec.encoder, {"image_size": spec.size, "patch_size": spec.patch}
    require(spec.pooling != "mean", "its image tower has mean pooling, which no ViT of Transformers' has")
    require(spec.class_token == (spec.pooling == "first"), "its image tower has a class token that it does not pool")
    require(spec.patch_bias != encoder.input_norm, "its image tower's stem is neither ViT's nor CLIP's")
    if spec.pooling == "attention":
        return _config("siglip_vision_model", "image", encoder) | shape, names.CLIP_IMAGE
    if encoder.input_norm:
        return _config("clip_vision_model", "image", encoder, input_norm=True) | shape, names.CLIP_IMAGE
    shape["qkv_bias"] = encoder.qkv_bias
    if not encoder.layer_scale:
        pooler = {"pooler_act": "linear", "pooler_output_size": spec.width}
        return _config("vit", "image", encoder, qkv_bias=encoder.qkv_bias) | shape | pooler, names.VIT

    gated = encoder.gated_mlp
    traits = {"gated_mlp": True, "activation": "silu"} if gated else {}
    config = _config("dinov2", "image", encoder, layer_scale=True, qkv_bias=encoder.qkv_bias, **traits)
    inner = 4 * spec.width  # DINOv2's config states a whole multiple, of which a gated MLP takes two thirds
    fits = -(-(2 * inner // 3) // 8) * 8 == encoder.mlp_width if gated else not encoder.mlp_width % spec.width
    require(fits, "its image tower's MLP has a width that DINOv2's config cannot state")
    mlp = {"mlp_ratio": 4 if gated else encoder.mlp_width // spec.width, "use_swiglu_ffn": gated}
    return config | shape | mlp | {"use_mask_token": False}, names.GATED_DINOV2 if gated else names.DINOV2


def text_tower(spec: TextSpec, tokenizer: Tokenizer) -> tuple[Config, Layout]:
    encoder, framing = spec.encoder, tokenizer.framing
    tokens = {"vocab_size": spec.vocab_size, "pad_token_id": fast_tokenizer.pad_id(tokenizer)}
    if encoder.relative_buckets and not encoder.post_norm:
        require(not (spec.positions or spec.segments or spec.causal) and framing.fill is None, "its T5 is not plain")
        config, table = _t5(encoder)
        return config | tokens, table
    tokens["max_position_embeddings"] = spec.positions
    if encoder.post_norm:
        require(not spec.causal and framing.fill is None, "its text tower's mask is not BERT's")
        config = _config("bert", "text", encoder, post_norm=True, input_norm=True)
        return config | tokens | {"type_vocab_size": spec.segments or 1}, names.BERT

    require(spec.pooling == "last", f"its text tower has {spec.pooling} pooling, where CLIP's and SigLIP's has last")
    require(len(framing.end) == 1 if spec.causal else framing.fill is not None, "its captions have no end to pool")
    # For the sake of old files, an end token of 2 makes Transformers' CLIP pool the largest id.
    require(not spec.causal or framing.end != (2,), "Transformers' CLIP cannot pool an end token whose id is 2")
    tokens |= {"bos_token_id": next(iter(framing.start), None), "eos_token_id": next(iter(framing.end), None)}
    return _config("clip_text_model" if spec.causal else "siglip_text_model", "text", encoder) | tokens, names.CLIP_TEXT


def _config(kind: str, side: str, encoder: TransformerSpec, **traits: Any) -> Config:
    """The keys that all configs share. `traits` are where the architecture `kind` differs from a plain transformer."""
    require_traits(side, encoder, *{"activation", "norm_epsilon"} - traits.keys(), **traits)
    return {
        "model_type": kind,
        "hidden_size": encoder.width,
        "num_hidden_layers": encoder.depth,
        "num_attention_heads": encoder.heads,
        "intermediate_size": encoder.mlp_width,
        "hidden_act": {"gelu_tanh": "gelu_pytorch_tanh"}.get(encoder.activation, encoder.activation),
        "layer_norm_eps": encoder.norm_epsilon,
    }


def _t5(encoder: TransformerSpec) -> tuple[Config, Layout]:
    """Any T5 as an mT5, the only one that open_clip knows."""
    free = "activation", "norm_epsilon", "gated_mlp", "attention_width", "relative_buckets", "relative_reach"
    require_traits("text", encoder, *free, rms_norm=True, qkv_bias=False, other_biases=False, scaled_logits=False)
    mlp = "gated-" * encoder.gated_mlp + encoder.activation.replace("gelu_tanh", "gelu")
    config = {
        "model_type": "mt5",
        "d_model": encoder.width,
        "d_kv": encoder.head_width,
        "d_ff": encoder.mlp_width,
        "num_layers": encoder.depth,
        "num_decoder_layers": 1,  # it is built, and then dropped
        "num_heads": encoder.heads,
        "feed_forward_proj": mlp,
        "layer_norm_epsilon": encoder.norm_epsilon,
        "relative_attention_num_buckets": encoder.relative_buckets,
        "relative_attention_max_distance": encoder.relative_reach,
    }
    return config, names.GATED_T5 if encoder.gated_mlp else names.T5


def text_weights(spec: TextSpec, weights: Weights, table: Layout, prefix: str) -> Weights:
    theirs = layout.write(weights, table.places("text", spec, prefix))
    if table is names.BERT and not spec.segments:
        theirs[prefix + table.names["segments"]] = np.zeros((1, spec.width))
    return theirs


def pooler(prefix: str, width: int, gain: float = 1) -> Weights:
    """The weights of a ViT's or BERT's pooler that only scales its input."""
    return {f"{prefix}pooler.dense.weight": gain * np.eye(width), f"{prefix}pooler.dense.bias": np.zeros(width)}


def image_processor(model: Bundle) -> Config:
    """The content of preprocessor_config.json."""
    if model.preprocessing.resize != "squash" and model.preprocessing.crop_rounding != "floor":
        log.warning("Transformers has no crop_rounding=even: for some images its crop lies one pixel further back.")
    images = model.preprocessing
    tower: Any = model.spec.image
    square, side = {"height": images.size, "width": images.size}, round(images.size / images.crop_share)
    resized = {"crop": {"shortest_edge": side}, "squash_crop": {"height": side, "width": round(side * images.aspect)}}
    return {
        "image_processor_type": "CLIPImageProcessor",  # it can both squash and crop
        "size": resized.get(images.resize, square),
        "do_center_crop": images.resize in resized,
        "crop_size": square,
        "resample": int(images.filter),
        "image_mean": tower.mean,
        "image_std": tower.std,
    }
