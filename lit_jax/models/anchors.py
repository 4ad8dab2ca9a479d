"""Anchor pooling (PAL, arXiv 2605.16834), alone or joined with the closed form. These heads read a tower's tokens."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from lit_jax.models.heads import HeadSpec
from lit_jax.models.layers import normal, unit_length

TEMPERATURE = 0.03
LINEAR_WEIGHT = 0.8  # of the closed form in a joined cosine, where each block's anchors have 1


class Anchors(nnx.Module):
    """Each output is one learned anchor's cosine with the tokens, pooled by a softmax over them.

    Each block has anchors of its own, whose outputs have unit length.
    """

    def __init__(self, spec: HeadSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        blocks = spec.token_blocks
        self.anchors = normal(rngs, (blocks, spec.anchors, spec.token_width), spec.token_width**-0.5)
        self.mean_token = nnx.Param(jnp.zeros(blocks * spec.token_width))  # from the data, and not trained
        # Pooled cosines are all positive. A learned offset centres them as well as a batch's mean, and needs no state.
        self.offset = nnx.Param(jnp.zeros(blocks * spec.anchors))

    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n anchors"]:
        spec = self.spec
        count = x.shape[0]
        blocks = spec.token_blocks
        tokens = x[:, spec.pooled :].reshape(count * spec.tokens, blocks * spec.token_width)
        # The tokens that a short caption lacks are zeros.
        present = jnp.abs(tokens[:, -spec.token_width :]).max(axis=-1).reshape(-1, spec.tokens, 1) > 0
        centred = jnp.split(tokens - jax.lax.stop_gradient(self.mean_token[...]), blocks, axis=1)
        anchors = jnp.split(unit_length(self.anchors[...].reshape(-1, spec.token_width)), blocks)
        offsets = jnp.split(self.offset[...], blocks)

        outputs = []
        for block in range(blocks):
            cosines = (unit_length(centred[block]) @ anchors[block].T).reshape(count, spec.tokens, spec.anchors)
            weights = jax.nn.softmax(jnp.where(present, cosines / TEMPERATURE, -1e9), axis=1)
            outputs.append(unit_length((weights * cosines).sum(axis=1) - offsets[block]))
        return jnp.concatenate(outputs, axis=1)


class Joined(Anchors):
    """The closed form on the pooled features beside the anchors of each block, all at unit length.

    The closed form stays as it was fitted, so the anchors learn what it misses.
    """

    def __init__(self, spec: HeadSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, rngs)
        # Not a `kernel`, which would decay.
        self.matrix = normal(rngs, (spec.pooled, spec.linear_outputs), spec.pooled**-0.5)
        self.shift = nnx.Param(jnp.zeros(spec.linear_outputs))

    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n outputs"]:
        matrix, shift = jax.lax.stop_gradient((self.matrix[...], self.shift[...]))
        linear = unit_length(x[:, : self.spec.pooled] @ matrix + shift)
        return jnp.concatenate([LINEAR_WEIGHT**0.5 * linear, super().__call__(x)], axis=1)
