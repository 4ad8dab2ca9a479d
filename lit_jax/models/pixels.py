"""What every image tower does first."""

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from lit_jax.models.layers import Compute

Colour = tuple[float, float, float]
Pixels = UInt8[Array, "n size size 3"]


def normalise(
    pixels: UInt8[Array, "*shape 3"], mean: Colour, std: Colour, compute: Compute
) -> Float[Array, "*shape 3"]:
    return ((pixels / 255 - jnp.array(mean)) / jnp.array(std)).astype(compute.activations)


def cut_patches(pixels: Pixels, patch: int) -> UInt8[Array, "n grid grid patch patch 3"]:
    """Cuts images into patches. As a strided convolution would, it drops what fills no patch."""
    count = pixels.shape[0]
    grid = pixels.shape[1] // patch
    covered = pixels[:, : grid * patch, : grid * patch]
    return covered.reshape(count, grid, patch, grid, patch, 3).swapaxes(2, 3)
