"""Perception Encoder's image towers as timm builds them, which is also how open_clip holds them."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from lit_jax.formats.settings import Depth, Flag, Ratio, Settings, Square, Width
from lit_jax.models.perception import PerceptionSpec
from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.two_tower import ImageSpec, Weights


class _Sizes(NamedTuple):
    patch: int
    width: int
    depth: int
    heads: int
    rotary_grid: int
    mlp_ratio: float = 4.0
    class_token: bool = True


ARCHITECTURES = {
    "vit_pe_core_tiny_patch16_384": _Sizes(16, 192, 12, 3, 24),
    "vit_pe_core_small_patch16_384": _Sizes(16, 384, 12, 6, 24),
    "vit_pe_core_base_patch16_224": _Sizes(16, 768, 12, 12, 14),
    "vit_pe_core_large_patch14_336": _Sizes(14, 1024, 24, 16, 24),
    "vit_pe_core_gigantic_patch14_448": _Sizes(14, 1536, 50, 16, 32, 8960 / 1536, class_token=False),
}
# How its blocks differ from a plain transformer's.
TRAITS: dict[str, Any] = {"activation": "gelu", "norm_epsilon": 1e-5, "input_norm": True, "rotary_base": 10_000.0}


def read_spec(name: str, args: Settings, size: int) -> PerceptionSpec:
    """Returns the tower that timm builds from one of the `ARCHITECTURES` and from `args`."""
    usual = ARCHITECTURES[name]
    width = args.get("embed_dim", Width, usual.width)
    heads = args.get("num_heads", Width, usual.heads)
    pool_heads = args.get("attn_pool_num_heads", Width, 8)
    patch = args.get("patch_size", Square, usual.patch)
    if width % (4 * heads):
        args.refuse("num_heads", "rotary positions need a head's width to be a multiple of 4")
    if width % pool_heads:
        args.refuse("attn_pool_num_heads", f"that does not divide the width, {width}")
    if patch > size:
        args.refuse("patch_size", f"its images have {size} pixels a side")

    mlp_width = max(1, int(width * args.get("mlp_ratio", Ratio, usual.mlp_ratio)))
    return PerceptionSpec(
        TransformerSpec(width, args.get("depth", Depth, usual.depth), heads, mlp_width, **TRAITS),
        size,
        patch,
        pooling="attention",
        patch_bias=False,
        class_token=args.get("class_token", Flag, usual.class_token),
        resize_as="timm",
        rotary_grid=args.get("ref_feat_shape", Square, usual.rotary_grid),
        rotary_offset=args.get("rope_grid_offset", float, 1.0 if usual.class_token else 0.0),
        pool_heads=pool_heads,
        pool_mlp_width=max(1, int(width * args.get("attn_pool_mlp_ratio", Ratio, 4))),
    )


def in_our_order(spec: ImageSpec, weights: Weights) -> Weights:
    """Reorders the channels of queries and keys alike, which leaves their products as they are.

    timm turns a head's channel 2i with 2i + 1, and we turn channel i with i + head_width / 2. The weights of any
    other tower are returned as they are.
    """
    if not isinstance(spec, PerceptionSpec):
        return weights
    return _reordered(weights, _their_channels(spec.encoder))


def in_timms_order(spec: ImageSpec, weights: Weights) -> Weights:
    """Undoes `in_our_order`."""
    if not isinstance(spec, PerceptionSpec):
        return weights
    return _reordered(weights, np.argsort(_their_channels(spec.encoder)))


def _their_channels(encoder: TransformerSpec) -> Int[np.ndarray, " width"]:
    """Returns timm's number for each of our channels."""
    return np.arange(encoder.width).reshape(encoder.heads, -1, 2).swapaxes(1, 2).ravel()


def _reordered(weights: Weights, order: Int[np.ndarray, " width"]) -> Weights:
    reordered = dict(weights)
    for name, weight in weights.items():
        if name.startswith("image.encoder.blocks.") and name.split(".")[-2] in ("query", "key"):
            reordered[name] = np.take(weight, order, axis=-1)
    return reordered
