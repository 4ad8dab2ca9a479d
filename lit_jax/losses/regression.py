"""The regression loss, which pulls each text's embedding to a target and needs no negatives."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from lit_jax.losses import tiled
from lit_jax.losses.tiled import Embeddings


def regression_loss(
    image: Embeddings, text: Embeddings, valid: Bool[ArrayLike, " n"] | None = None
) -> Float[Array, ""]:
    """The mean over pairs of ‖text - image‖², which at unit length is 2 - 2·cosine (Reimers and Gurevych, 2020).

    No row meets another, so there is nothing to gather or tile.
    """
    valid = tiled.masks(len(image), valid)["valid"]
    image, text = (side.astype(jnp.float32) for side in tiled.embeddings(image, text, valid))
    return jnp.sum(tiled.mean_weights(valid) * jnp.square(text - image).sum(axis=1))
