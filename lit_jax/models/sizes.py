"""The papers' architectures by name."""

import dataclasses

from lit_jax.models.mixer import MixerSpec
from lit_jax.models.resnet import ResNetSpec
from lit_jax.models.text import TextSpec
from lit_jax.models.transformer import TransformerSpec
from lit_jax.models.vit import ViTSpec

SIZES = {
    "Ti": TransformerSpec(width=192, depth=12, heads=3, mlp_width=768),
    "S": TransformerSpec(width=384, depth=12, heads=6, mlp_width=1536),
    "M": TransformerSpec(width=512, depth=12, heads=8, mlp_width=2048),  # the text tower of CLIP ViT-B
    "B": TransformerSpec(width=768, depth=12, heads=12, mlp_width=3072),
    "L": TransformerSpec(width=1024, depth=24, heads=16, mlp_width=4096),
    "So400m": TransformerSpec(width=1152, depth=27, heads=16, mlp_width=4304),
    "H": TransformerSpec(width=1280, depth=32, heads=16, mlp_width=5120),
    "g": TransformerSpec(width=1408, depth=40, heads=16, mlp_width=6144),
}

_MIXERS = {"S": (512, 8), "B": (768, 12), "L": (1024, 24)}  # width and depth
_RESNET_DEPTHS = {
    18: (2, 2, 2, 2),
    26: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def image_tower(family: str, variant: str, size: int) -> ViTSpec:
    """Describes a tower of the family `vit` or `clip`, in a variant such as `B/16`."""
    name, patch = variant.split("/")
    if family == "vit":
        return ViTSpec(SIZES[name], size, int(patch))
    encoder = dataclasses.replace(SIZES[name], activation="quick_gelu", norm_epsilon=1e-5, input_norm=True)
    return ViTSpec(encoder, size, int(patch), patch_bias=False, mean=CLIP_MEAN, std=CLIP_STD)


def mixer(variant: str, patch: int, size: int) -> MixerSpec:
    width, depth = _MIXERS[variant]
    return MixerSpec(width, depth, width // 2, 4 * width, size, patch)


def resnet(layers: int) -> ResNetSpec:
    bottleneck = layers not in (18, 34)
    first_width = 256 if bottleneck else 64
    widths = tuple(first_width * 2**stage for stage in range(4))
    return ResNetSpec(_RESNET_DEPTHS[layers], widths, bottleneck=bottleneck)


def bit(layers: int, factor: int) -> ResNetSpec:
    widths = tuple(256 * factor * 2**stage for stage in range(4))
    return ResNetSpec(_RESNET_DEPTHS[layers], widths, 64 * factor, kind="bit")


def text_tower(family: str, variant: str, vocab_size: int, max_tokens: int) -> TextSpec:
    """Describes a tower of the family `plain` (LiT's), `clip` or `bert`, in a variant such as `B`."""
    encoder = SIZES[variant]
    if family == "plain":
        return TextSpec(encoder, vocab_size, max_tokens, pooling="last")
    if family == "clip":
        encoder = dataclasses.replace(encoder, activation="quick_gelu", norm_epsilon=1e-5)
        return TextSpec(encoder, vocab_size, max_tokens, pooling="last", causal=True)
    encoder = dataclasses.replace(encoder, activation="gelu", norm_epsilon=1e-12, post_norm=True, input_norm=True)
    return TextSpec(encoder, vocab_size, max_tokens, pooling="first", segments=2)
