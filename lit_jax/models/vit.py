"""The Vision Transformer (Dosovitskiy et al., 2021), which also covers DINOv2's, DINOv3's, CLIP's and SigLIP's."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from lit_jax.models.cut import Cut, States
from lit_jax.models.layers import Compute, Dense, Dropout, activate, normal
from lit_jax.models.pixels import Colour, Pixels, cut_patches, normalise
from lit_jax.models.taps import Taps
from lit_jax.models.transformer import Coordinates, Tokens, Transformer, TransformerSpec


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
    # Intermediate features: the class token and mean patch of each of these blocks, after any attention pool's output.
    taps: Taps | None = None

    @property
    def width(self) -> int:
        """The width of the tower's features."""
        if self.taps is None:
            return self.encoder.width
        vectors = len(self.taps.blocks) * (self.class_tokens + 1) + self.taps.tokens * self.taps.token_blocks
        if self.pooling == "attention":
            vectors += 1
        return self.encoder.width * vectors

    @property
    def grid(self) -> int:
        """The number of patches along a side."""
        return self.size // self.patch

    @property
    def class_tokens(self) -> int:
        return 1 if self.class_token else 0

    @property
    def length(self) -> int:
        """The number of tokens that have a position: all but the registers."""
        return self.class_tokens + self.grid**2

    @property
    def tokens(self) -> int:
        return self.length + self.registers

    @property
    def learns_positions(self) -> bool:
        return not self.encoder.rotary_base

    @property
    def pool_sizes(self) -> TransformerSpec:
        """The sizes, norm and activation of an attention pool."""
        return self.encoder

    def patch_coordinates(self) -> Float[np.ndarray, "patches 2"]:
        """Returns what rotary positions turn by. These are DINOv3's, which run from -2 pi to 2 pi at any size."""
        rows_and_columns = np.indices((self.grid, self.grid)).reshape(2, -1).T
        return 2 * np.pi * ((2 * rows_and_columns + 1) / self.grid - 1)


class AttentionPool(nnx.Module):
    """SigLIP's pooling (Zhai et al., 2022): one learned query attends to all tokens, and an MLP follows."""

    def __init__(self, spec: TransformerSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.probe = normal(rngs, (spec.width,), spec.width**-0.5)
        self.query = Dense(spec.width, spec.width, rngs)
        self.key = Dense(spec.width, spec.width, rngs)
        self.value = Dense(spec.width, spec.width, rngs)
        self.out = Dense(spec.width, spec.width, rngs)
        self.mlp_norm = spec.norm()
        self.up = Dense(spec.width, spec.mlp_width, rngs)
        self.down = Dense(spec.mlp_width, spec.width, rngs)

    def __call__(self, x: Float[Array, "n length width"]) -> Float[Array, "n width"]:
        # With one query, no token needs a key or a value of its own. The key's matrix goes onto the query, and the
        # value's onto each head's mean of the tokens. That is a fiftieth of the work, where only the pool trains.
        count, _, width = x.shape
        heads = self.spec.heads
        assert self.key.bias is not None and self.value.bias is not None
        query = self.query(self.probe[...]).reshape(heads, -1) * (width // heads) ** -0.5
        to_logits = (self.key.kernel[...].reshape(width, heads, -1) * query).sum(axis=-1)
        offsets = (self.key.bias[...].reshape(heads, -1) * query).sum(axis=-1)
        logits = jnp.matmul(x, to_logits.astype(x.dtype), preferred_element_type=jnp.float32) + offsets
        attention = jax.nn.softmax(logits.transpose(0, 2, 1)).astype(x.dtype)
        means = jnp.matmul(attention, x)
        values = jnp.einsum("nhw,whd->nhd", means, self.value.kernel[...].reshape(width, heads, -1).astype(x.dtype))
        x = self.out(values.reshape(count, width) + self.value.bias[...].astype(x.dtype))
        return x + self.down(activate(self.spec.activation, self.up(self.mlp_norm(x))))


class ViT(nnx.Module):
    BLOCKS = "encoder.blocks"

    def __init__(self, spec: ViTSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        width = spec.encoder.width
        self.patches = Dense(spec.patch * spec.patch * 3, width, rngs, spec.patch_bias)
        self.class_token = normal(rngs, (width,), width**-0.5) if spec.class_token else None
        self.positions = normal(rngs, (spec.length, width), width**-0.5) if spec.learns_positions else None
        self.encoder = Transformer(spec.encoder, rngs)
        self.pool = AttentionPool(spec.pool_sizes, rngs) if spec.pooling == "attention" else None
        self.registers = normal(rngs, (spec.registers, width), width**-0.5) if spec.registers else None

    def __call__(self, inputs: Pixels | States, compute: Compute) -> Float[Array, "n width"]:
        """Returns the features of images, or of the states that `first_blocks` made of them."""
        spec = self.spec
        if isinstance(inputs, States):
            x = inputs.rows.reshape(-1, inputs.cut.tokens, inputs.cut.token_width)
            start = inputs.cut.blocks
        else:
            x = self._embed(inputs, compute)
            start = 0
        count, length, _ = x.shape

        if spec.taps is None and spec.pooling == "first":
            first_tokens = jnp.arange(count) * length
            return self._encode(x, compute, only=first_tokens, start=start).astype(jnp.float32)
        x = self._encode(x, compute, start=start).reshape(count, length, -1)
        if spec.taps is not None:
            return self._intermediate_features(x, spec.taps)
        if self.pool is not None:
            return self.pool(x).astype(jnp.float32)
        return self._mean_patch(x)

    def first_blocks(self, pixels: Pixels, compute: Compute, cut: Cut) -> Float[Array, "n states"]:
        """Runs the tower as far as the cut."""
        return self._encode(self._embed(pixels, compute), compute, stop=cut.blocks).reshape(-1, cut.width)

    def _encode(
        self,
        x: Float[Array, "n length states"],
        compute: Compute,
        only: Int[Array, " n"] | None = None,
        start: int = 0,
        stop: int | None = None,
    ) -> Tokens:
        count, length, _ = x.shape
        coordinates = _coordinates(self.spec) if self.spec.encoder.rotary_base else None
        output_blocks = () if self.spec.taps is None else self.spec.taps.blocks
        x = x.reshape(count * length, -1)
        return self.encoder(x, count, None, Dropout(), only, compute, coordinates, output_blocks, start, stop)

    def _embed(self, pixels: Pixels, compute: Compute) -> Float[Array, "n length width"]:
        """Returns each image's tokens: any class token, any registers, and then the patches."""
        spec = self.spec
        count = pixels.shape[0]
        width = spec.encoder.width
        patches = spec.grid**2
        x = normalise(cut_patches(pixels, spec.patch), spec.mean, spec.std, compute)
        x = self.patches(x.reshape(count * patches, -1)).reshape(count, patches, -1)
        if self.class_token is not None:
            x = jnp.concatenate([jnp.broadcast_to(self.class_token[...], (count, 1, width)), x], axis=1)
        if self.positions is not None:
            x += self.positions[...]
        if self.registers is not None:
            registers = jnp.broadcast_to(self.registers[...], (count, spec.registers, width))
            x = jnp.concatenate([x[:, :-patches], registers, x[:, -patches:]], axis=1)
        return x

    def _mean_patch(self, x: Float[Array, "n length states"]) -> Float[Array, "n states"]:
        patches = self.spec.grid**2
        return x[:, -patches:].mean(axis=1, dtype=jnp.float32)

    def _intermediate_features(self, x: Float[Array, "n length states"], taps: Taps) -> Float[Array, "n features"]:
        """Lays out the features as taps.py describes. Each token of `x` holds the states of several blocks."""
        spec = self.spec
        count, _, states = x.shape
        width = spec.encoder.width
        mean = self._mean_patch(x)
        attended = []
        if self.pool is not None:
            attended.append(self.pool(x[..., -width:]).astype(jnp.float32))  # it reads only the last block
        token_width = taps.token_blocks * width
        tokens = x[:, : taps.tokens, -token_width:].reshape(count, taps.tokens * token_width)
        class_token = x[:, : spec.class_tokens].reshape(count, spec.class_tokens * states)
        return jnp.concatenate([*attended, class_token, mean, tokens], axis=1)


def _coordinates(spec: ViTSpec) -> Coordinates:
    """Returns every token's coordinates. Those before the patches get 0, and so are not turned."""
    coordinates = np.pad(spec.patch_coordinates(), ((spec.tokens - spec.grid**2, 0), (0, 0)))
    return jnp.asarray(coordinates[None], jnp.float32)
