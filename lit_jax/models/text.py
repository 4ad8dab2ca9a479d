"""The text transformer: BERT and its kin, T5's encoder, CLIP's causal one and LiT's plain one, over packed captions."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from input_pipeline.text.packing import PackedText
from lit_jax.models.layers import Compute, Dropout, normal
from lit_jax.models.pooling import Pooling, Projection, ProjectionSpec, pool
from lit_jax.models.taps import Taps
from lit_jax.models.transformer import Transformer, TransformerSpec


@dataclasses.dataclass(frozen=True)
class TextSpec:
    encoder: TransformerSpec
    vocab_size: int
    positions: int  # 0 for T5 and ModernBERT, which have no table of them
    pooling: Pooling
    causal: bool = False
    segments: int = 0  # BERT's token types. A caption is always of the first.
    kind: Literal["transformer"] = "transformer"
    # From Sentence Transformers.
    more_poolings: tuple[Pooling, ...] = ()  # their results are joined to that of `pooling`
    unpooled_prefix: int | None = None  # how many first tokens pooling leaves out. None: it also takes a prefix's.
    projections: tuple[ProjectionSpec, ...] = ()  # follow the pooling
    taps: Taps | None = None  # the features are then each block's mean token, in place of all pooling and projections

    @property
    def width(self) -> int:
        """Of the tower's features."""
        if self.taps:
            return self.encoder.width * (len(self.taps.blocks) + self.taps.tokens * self.taps.token_blocks)
        return self.projections[-1].outputs if self.projections else self.encoder.width * (1 + len(self.more_poolings))


class TextTransformer(nnx.Module):
    BLOCKS = "encoder.blocks"

    def __init__(self, spec: TextSpec, rngs: nnx.Rngs) -> None:
        self.spec, width = spec, spec.encoder.width
        self.tokens = normal(rngs, (spec.vocab_size, width), 0.02)
        self.positions = normal(rngs, (spec.positions, width), 0.01) if spec.positions else None
        self.segments = normal(rngs, (spec.segments, width), 0.01) if spec.segments else None
        self.encoder = Transformer(spec.encoder, rngs)
        self.projections = nnx.List([Projection(each, rngs) for each in spec.projections])

    def __call__(self, text: PackedText, compute: Compute, dropout: Dropout) -> Float[Array, "captions width"]:
        """`dropout` comes with a key for each caption."""
        spec = self.spec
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
        mask = jnp.tril(same_caption) if spec.causal else same_caption
        coordinates = position.reshape(rows, -1, 1) if spec.encoder.rotary_base else None

        if spec.taps:
            x = self.encoder(x, rows, mask, dropout, None, compute, coordinates, spec.taps.blocks)
            place = jnp.minimum(jnp.arange(spec.taps.tokens), length[:, None] - 1)
            kept = spec.taps.token_blocks * spec.encoder.width
            tokens = x[:, -kept:][start[:, None] + place]
            tokens = jnp.where((jnp.arange(spec.taps.tokens) < length[:, None])[..., None], tokens, 0)
            flat = tokens.reshape(start.shape[0], spec.taps.tokens * kept)
            return jnp.concatenate([pool("mean", x, same_caption, position, start), flat], axis=1)

        skipped = jnp.minimum(spec.unpooled_prefix, length - 1) if spec.unpooled_prefix else 0
        ends = {"first": start + skipped, "last": start + length - 1}
        only = None if spec.more_poolings else ends.get(spec.pooling)
        x = self.encoder(x, rows, mask, dropout, only, compute, coordinates)
        if only is None:
            taken = same_caption
            if spec.unpooled_prefix:
                taken &= (position >= ends["first"][owner] - start[owner]).reshape(rows, 1, -1)
            pooled = [
                x[ends[mode]] if mode in ends else pool(mode, x, taken, position, start)
                for mode in (spec.pooling, *spec.more_poolings)
            ]
            x = jnp.concatenate(pooled, axis=-1)
        x = x.astype(jnp.float32)
        for projection in self.projections:
            x = projection(x)
        return x
