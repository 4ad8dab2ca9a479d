"""The Vision Transformer (Dosovitskiy et al., 2021), which also covers DINOv2's, DINOv3's, CLIP's and SigLIP's."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from lit_jax.models.layers import Compute, Dense, Dropout, activate, normal
from lit_jax.models.pixels import Colour, Pixels, cut_patches, normalise
from lit_jax.models.taps import Taps
from lit_jax.models.transformer import Coordinates, Transformer, TransformerSpec


@dataclasses.dataclass(frozen=True)
class ViTSpec:
    encoder: TransformerSpec
    size: int
    patch: int
    pooling: Literal["first", "mean", "attention"] = "first"  # the class token, the patches' mean, or a learned probe
    patch_bias: bool = True
    mean: Colour = (0.5, 0.5, 0.5)
    std: Colour = (0.5, 0.5, 0.5)
    class_token: bool = True
    resize_as: Literal["transformers", "timm", "big_vision"] = "transformers"  # whose rule resizes the positions
    kind: Literal["vit"] = "vit"
    registers: int = 0  # learned tokens that have no position and are never pooled (Darcet et al., 2024)
    taps: Taps | None = None  # the features are then each block's class token and mean patch, and any attention pool's

    @property
    def width(self) -> int:
        """Of the tower's features."""
        if self.taps is None:
            return self.encoder.width
        pooled = len(self.taps.blocks) * (1 + self.class_token) + (self.pooling == "attention")
        return self.encoder.width * (pooled + self.taps.tokens * self.taps.token_blocks)

    @property
    def grid(self) -> int:
        return self.size // self.patch

    @property
    def length(self) -> int:
        """The tokens that have a position: all but the registers."""
        return self.class_token + self.grid**2


class AttentionPool(nnx.Module):
    """SigLIP's pooling (Zhai et al., 2022): one learned query attends to all tokens, and an MLP follows."""

    def __init__(self, spec: TransformerSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.probe = normal(rngs, (spec.width,), spec.width**-0.5)
        self.query, self.key, self.value, self.out = (Dense(spec.width, spec.width, rngs) for _ in range(4))
        self.mlp_norm = spec.norm()
        self.up, self.down = Dense(spec.width, spec.mlp_width, rngs), Dense(spec.mlp_width, spec.width, rngs)

    def __call__(self, x: Float[Array, "n length width"]) -> Float[Array, "n width"]:
        count, _, width = x.shape
        query = jnp.broadcast_to(self.query(self.probe[...].astype(x.dtype)), (count, 1, width))
        by_head = (y.reshape(*y.shape[:2], self.spec.heads, -1) for y in (query, self.key(x), self.value(x)))
        x = self.out(jax.nn.dot_product_attention(*by_head).reshape(count, width))
        return x + self.down(activate(self.spec.activation, self.up(self.mlp_norm(x))))


class ViT(nnx.Module):
    BLOCKS = "encoder.blocks"

    def __init__(self, spec: ViTSpec, rngs: nnx.Rngs) -> None:
        self.spec, width = spec, spec.encoder.width
        self.patches = Dense(spec.patch * spec.patch * 3, width, rngs, spec.patch_bias)
        self.class_token = normal(rngs, (width,), width**-0.5) if spec.class_token else None
        learned = not spec.encoder.rotary_base
        self.positions = normal(rngs, (spec.length, width), width**-0.5) if learned else None
        self.encoder = Transformer(spec.encoder, rngs)
        self.pool = AttentionPool(spec.encoder, rngs) if spec.pooling == "attention" else None
        self.registers = normal(rngs, (spec.registers, width), width**-0.5) if spec.registers else None

    def __call__(self, pixels: Pixels, compute: Compute) -> Float[Array, "n width"]:
        spec, count, width = self.spec, pixels.shape[0], self.spec.encoder.width
        x = normalise(cut_patches(pixels, spec.patch), spec.mean, spec.std, compute)
        x = self.patches(x.reshape(count * spec.grid**2, -1)).reshape(count, spec.grid**2, -1)
        if self.class_token is not None:
            x = jnp.concatenate([jnp.broadcast_to(self.class_token[...], (count, 1, width)), x], axis=1)
        if self.positions is not None:
            x += self.positions[...]
        if self.registers is not None:
            registers = jnp.broadcast_to(self.registers[...], (count, spec.registers, width))
            x = jnp.concatenate([x[:, : -(spec.grid**2)], registers, x[:, -(spec.grid**2) :]], axis=1)
        length = x.shape[1]
        x = x.reshape(count * length, -1)

        coordinates = _patch_centres(spec.grid, length) if self.positions is None else None
        only = jnp.arange(count) * length if spec.pooling == "first" and not spec.taps else None
        x = self.encoder(x, count, None, Dropout(), only, compute, coordinates, spec.taps.blocks if spec.taps else ())
        if only is not None:
            return x.astype(jnp.float32)
        x = x.reshape(count, length, -1)
        mean = x[:, -(spec.grid**2) :].mean(axis=1, dtype=jnp.float32)
        pooled = [] if self.pool is None else [self.pool(x[..., -width:]).astype(jnp.float32)]
        if spec.taps is None:
            return (*pooled, mean)[0]
        kept = spec.taps.token_blocks * width
        tokens = x[:, : spec.taps.tokens, -kept:].reshape(count, spec.taps.tokens * kept)
        first = x[:, : int(spec.class_token)].reshape(count, spec.class_token * x.shape[-1])
        return jnp.concatenate([*pooled, first, mean, tokens], axis=1)


def _patch_centres(grid: int, length: int) -> Coordinates:
    """DINOv3's coordinates, from -2 pi to 2 pi at any size. The tokens before the patches get 0, and are not turned."""
    centres = 2 * np.pi * ((2 * np.indices((grid, grid)).reshape(2, -1).T + 1) / grid - 1)
    return jnp.asarray(np.pad(centres, ((length - grid**2, 0), (0, 0)))[None], jnp.float32)
