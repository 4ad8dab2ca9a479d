"""The head that adapts a published model: its own head, centred, and then x + xW.

It exists only while a run trains. `training/adaptation.py` then multiplies it out into a plain linear head.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from lit_jax.models.heads import HeadSpec
from lit_jax.models.layers import Dense, unit_length

DIRECTIONS = 128  # of the closed form
MOST_OUTPUTS = 1024  # of an adapted model, as far as the closed form decides it


class Residual(nnx.Module):
    """Only W trains. It starts at zero, so training starts from the published model and adds to it."""

    def __init__(self, spec: HeadSpec, rngs: nnx.Rngs) -> None:
        width = spec.outputs
        directions = max(0, min(DIRECTIONS, width, MOST_OUTPUTS - width))
        self.published = Dense(spec.inputs, width, rngs, spec.bias)  # locked
        self.residual = nnx.Param(jnp.zeros((width, width)))
        # These two are fitted to the data before the first step. The closed form joins in only after training, so
        # that W learns to work alone: two models that overfit in different ways are better together.
        self.mean = nnx.Param(jnp.zeros(width))
        self.closed_form = nnx.Param(jnp.zeros((width, directions))) if directions else None

    def __call__(self, features: Float[Array, "n inputs"]) -> Float[Array, "n outputs"]:
        x = self.published(features)
        mean_direction = unit_length(jax.lax.stop_gradient(self.mean[...]))
        x = x - jnp.outer(x @ mean_direction, mean_direction)
        return x + x @ self.residual[...]
