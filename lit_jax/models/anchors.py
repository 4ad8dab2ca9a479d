"""Anchor pooling (PAL, arXiv 2605.16834), alone or joined with the closed form. These heads read a tower's tokens."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from lit_jax.models.heads import HeadSpec
from lit_jax.models.layers import normal, unit_length

TEMPERATURE = 0.03
LINEAR_WEIGHT = 0.6  # of the closed form in a joined cosine, where the anchors have 1


class Anchors(nnx.Module):
    """Each output is one learned anchor's cosine with the tokens, pooled by a softmax over them."""

    def __init__(self, spec: HeadSpec, rngs: nnx.Rngs, count: int | None = None) -> None:
        self.spec, count = spec, count or spec.outputs
        self.anchors = normal(rngs, (count, spec.token_width), spec.token_width**-0.5)
        self.mean_token = nnx.Param(jnp.zeros(spec.token_width))  # from the data, and not trained
        # Pooled cosines are all positive. A learned offset centres them as well as a batch's mean, and needs no state.
        self.offset = nnx.Param(jnp.zeros(count))

    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n anchors"]:
        spec = self.spec
        tokens = x[:, spec.pooled :].reshape(x.shape[0] * spec.tokens, spec.token_width)
        present = jnp.abs(tokens).max(axis=-1).reshape(-1, spec.tokens, 1) > 0
        centred = unit_length(tokens - jax.lax.stop_gradient(self.mean_token[...]))
        cosines = (centred @ unit_length(self.anchors[...]).T).reshape(x.shape[0], spec.tokens, self.offset.shape[0])
        weights = jax.nn.softmax(jnp.where(present, cosines / TEMPERATURE, -1e9), axis=1)
        return (weights * cosines).sum(axis=1) - self.offset[...]


class Joined(Anchors):
    """The closed form on the pooled features beside the anchors, each at unit length and with half of the outputs.

    The closed form stays as it was fitted, so the anchors learn what it misses.
    """

    def __init__(self, spec: HeadSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, rngs, spec.outputs - spec.linear_outputs)
        # Not a `kernel`, which would decay.
        self.matrix = normal(rngs, (spec.pooled, spec.linear_outputs), spec.pooled**-0.5)
        self.shift = nnx.Param(jnp.zeros(spec.linear_outputs))

    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n outputs"]:
        matrix, shift = jax.lax.stop_gradient((self.matrix[...], self.shift[...]))
        linear = unit_length(x[:, : self.spec.pooled] @ matrix + shift)
        return jnp.concatenate([LINEAR_WEIGHT**0.5 * linear, unit_length(super().__call__(x))], axis=1)
