"""The text transformer: BERT, T5's encoder, CLIP's causal one and LiT's plain one, over packed captions."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from input_pipeline.text.packing import PackedText
from lit_jax.models.layers import Compute, Dropout, normal
from lit_jax.models.transformer import Transformer, TransformerSpec


@dataclasses.dataclass(frozen=True)
class TextSpec:
    encoder: TransformerSpec
    vocab_size: int
    positions: int  # 0 for T5, whose positions are relative
    pooling: Literal["first", "last", "mean"]
    causal: bool = False
    segments: int = 0  # BERT's token types. A caption is always of the first.
    kind: Literal["transformer"] = "transformer"

    @property
    def width(self) -> int:
        return self.encoder.width


class TextTransformer(nnx.Module):
    def __init__(self, spec: TextSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.tokens = normal(rngs, (spec.vocab_size, spec.width), 0.02)
        self.positions = normal(rngs, (spec.positions, spec.width), 0.01) if spec.positions else None
        self.segments = normal(rngs, (spec.segments, spec.width), 0.01) if spec.segments else None
        self.encoder = Transformer(spec.encoder, rngs)

    def __call__(self, text: PackedText, compute: Compute, dropout: Dropout) -> Float[Array, "captions width"]:
        """`dropout` comes with a key for each caption."""
        ids, caption, start, length = map(jnp.asarray, text)
        rows, owner = ids.shape[0], caption.ravel()
        position = jnp.where(owner < 0, 0, jnp.arange(ids.size) - start[owner])
        dropout = jax.tree.map(lambda keys: jax.vmap(jax.random.fold_in)(keys[owner], position), dropout)

        x = self.tokens[...][ids.ravel()]
        if self.positions is not None:
            x += self.positions[...][position]
        if self.segments is not None:
            x += self.segments[0]
        same_caption = caption[:, :, None] == caption[:, None, :]
        mask = jnp.tril(same_caption) if self.spec.causal else same_caption
        only = {"first": start, "last": start + length - 1, "mean": None}[self.spec.pooling]
        x = self.encoder(x.astype(compute.dtype), rows, mask, dropout, only, compute)
        if only is not None:
            return x.astype(jnp.float32)
        # A product sums each caption in a fixed order, which a scatter on a GPU would not.
        sums = jnp.matmul(same_caption.astype(x.dtype), x.reshape(*ids.shape, -1), preferred_element_type=jnp.float32)
        return sums.reshape(ids.size, -1)[start] / length[:, None]
