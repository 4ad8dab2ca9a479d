"""From a caption's tokens to one vector, and the layers that Sentence Transformers put after that."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from lit_jax.models.layers import ACTIVATIONS, Dense, LayerNorm, unit_length

# `sqrt_mean` divides the sum by the root of the count. `weighted_mean` weighs the nth token by n.
Pooling = Literal["first", "last", "mean", "max", "sqrt_mean", "weighted_mean"]

_ACTIVATIONS = ACTIVATIONS | {"identity": lambda x: x, "tanh": jnp.tanh, "sigmoid": jax.nn.sigmoid}


def pool(
    mode: Pooling,
    x: Float[Array, "tokens width"],
    taken: Bool[Array, "rows length length"],
    position: Int[Array, " tokens"],
    start: Int[Array, " captions"],
) -> Float[Array, "captions width"]:
    """Takes a mean or the maximum of each packed caption.

    `taken[r, i]` marks the tokens of row r that are pooled for the caption of token i.
    """
    rows, length, _ = taken.shape
    x = x.reshape(rows, length, -1)
    if mode == "max":
        in_caption = taken.reshape(rows * length, length, 1)[start]
        return jnp.where(in_caption, x[start // length], -jnp.inf).max(axis=1).astype(jnp.float32)
    weights = taken
    if mode == "weighted_mean":
        weights = taken * (position.reshape(rows, 1, length) + 1)
    # A product sums each caption in a fixed order, which a scatter on a GPU would not.
    sums = jnp.matmul(weights.astype(x.dtype), x, preferred_element_type=jnp.float32)
    sums = sums.reshape(rows * length, -1)[start]
    total = weights.sum(axis=-1).reshape(-1, 1)[start]
    if mode == "sqrt_mean":
        return sums / jnp.sqrt(total)
    return sums / total


@dataclasses.dataclass(frozen=True)
class ProjectionSpec:
    kind: Literal["dense", "layer_norm", "normalize", "truncate"]
    inputs: int
    outputs: int
    bias: bool = True
    activation: Literal["identity", "tanh", "sigmoid", "relu", "gelu", "silu"] = "identity"
    residual: bool = False


class Projection(nnx.Module):
    def __init__(self, spec: ProjectionSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.dense = Dense(spec.inputs, spec.outputs, rngs, spec.bias) if spec.kind == "dense" else None
        resized = spec.residual and spec.inputs != spec.outputs
        self.shortcut = Dense(spec.inputs, spec.outputs, rngs, False) if resized else None
        self.norm = LayerNorm(spec.inputs, 1e-5) if spec.kind == "layer_norm" else None

    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n outputs"]:
        if self.dense is not None:
            y = _ACTIVATIONS[self.spec.activation](self.dense(x))
            if self.shortcut is not None:
                return y + self.shortcut(x)
            if self.spec.residual:
                return y + x
            return y
        if self.norm is not None:
            return self.norm(x)
        if self.spec.kind == "normalize":
            return unit_length(x)
        return x[:, : self.spec.outputs]
