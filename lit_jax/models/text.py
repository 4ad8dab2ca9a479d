"""The text transformer: BERT and its kin, T5's encoder, CLIP's causal one and LiT's plain one, over packed captions."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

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
    # Intermediate features: the mean token of each of these blocks, in place of all pooling and projections.
    taps: Taps | None = None

    @property
    def width(self) -> int:
        """The width of the tower's features."""
        if self.taps is not None:
            return self.encoder.width * (len(self.taps.blocks) + self.taps.tokens * self.taps.token_blocks)
        if self.projections:
            return self.projections[-1].outputs
        return self.encoder.width * (1 + len(self.more_poolings))


class TextTransformer(nnx.Module):
    BLOCKS = "encoder.blocks"

    def __init__(self, spec: TextSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        width = spec.encoder.width
        self.tokens = normal(rngs, (spec.vocab_size, width), 0.02)
        self.positions = normal(rngs, (spec.positions, width), 0.01) if spec.positions else None
        self.segments = normal(rngs, (spec.segments, width), 0.01) if spec.segments else None
        self.encoder = Transformer(spec.encoder, rngs)
        self.projections = nnx.List([Projection(each, rngs) for each in spec.projections])

    def __call__(self, text: PackedText, compute: Compute, dropout: Dropout) -> Float[Array, "captions width"]:
        """Returns each caption's features. `dropout` comes with a key for each caption."""
        spec = self.spec
        ids, caption, start, length = map(jnp.asarray, text)
        rows = ids.shape[0]
        owner = caption.ravel()  # each token's caption, or -1 for padding
        position = jnp.where(owner < 0, 0, jnp.arange(ids.size) - start[owner])  # within that caption
        dropout = jax.tree.map(lambda keys: jax.vmap(jax.random.fold_in)(keys[owner], position), dropout)

        x = self.tokens[...][ids.ravel()]
        if self.positions is not None:
            x += self.positions[...][position]
        if self.segments is not None:
            x += self.segments[0]
        same_caption = caption[:, :, None] == caption[:, None, :]
        mask = jnp.tril(same_caption) if spec.causal else same_caption
        coordinates = position.reshape(rows, -1, 1) if spec.encoder.rotary_base else None

        if spec.taps is not None:
            x = self.encoder(x, rows, mask, dropout, None, compute, coordinates, output_blocks=spec.taps.blocks)
            means = pool("mean", x, same_caption, position, start)
            if not spec.taps.tokens:  # ONNX cannot reshape an empty array to a size that it has to work out
                return means
            tokens = _leading_tokens(x, start, length, spec.taps.tokens, spec.taps.token_blocks * spec.encoder.width)
            return jnp.concatenate([means, tokens], axis=1)

        skipped = jnp.minimum(spec.unpooled_prefix, length - 1) if spec.unpooled_prefix else 0
        single_tokens = {"first": start + skipped, "last": start + length - 1}
        if spec.pooling in single_tokens and not spec.more_poolings:
            x = self.encoder(x, rows, mask, dropout, single_tokens[spec.pooling], compute, coordinates)
            return self._project(x)

        x = self.encoder(x, rows, mask, dropout, None, compute, coordinates)
        taken = same_caption
        if spec.unpooled_prefix:
            is_past_prefix = position >= single_tokens["first"][owner] - start[owner]
            taken &= is_past_prefix.reshape(rows, 1, -1)
        pooled = []
        for mode in (spec.pooling, *spec.more_poolings):
            if mode in single_tokens:
                pooled.append(x[single_tokens[mode]])
            else:
                pooled.append(pool(mode, x, taken, position, start))
        return self._project(jnp.concatenate(pooled, axis=-1))

    def _project(self, pooled: Float[Array, "captions pooled"]) -> Float[Array, "captions width"]:
        x = pooled.astype(jnp.float32)
        for projection in self.projections:
            x = projection(x)
        return x


def one_to_a_row(ids: Int[Array, "rows width"], lengths: Int[Array, " rows"]) -> PackedText:
    """Gives each text a row to itself, within a traced function. Its tokens carry the row's number, and padding -1."""
    rows = jnp.arange(ids.shape[0])
    width = ids.shape[1]
    real = jnp.arange(width) < lengths[:, None]
    caption = jnp.where(real, rows[:, None], -1)
    return PackedText(jnp.where(real, ids, 0), caption, rows * width, lengths)  # type: ignore[arg-type]


def _leading_tokens(
    x: Float[Array, "tokens states"],
    start: Int[Array, " captions"],
    length: Int[Array, " captions"],
    count: int,
    width: int,
) -> Float[Array, "captions count*width"]:
    """Returns the last `width` values of each caption's first `count` tokens, with zeros for those that it lacks."""
    position = jnp.minimum(jnp.arange(count), length[:, None] - 1)
    tokens = x[:, -width:][start[:, None] + position]
    is_present = jnp.arange(count) < length[:, None]
    tokens = jnp.where(is_present[..., None], tokens, 0)
    return tokens.reshape(start.shape[0], count * width)
