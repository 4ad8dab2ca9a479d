"""MLP-Mixer (Tolstikhin et al., 2021). Its token MLPs fix the number of patches, and so the resolution."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from lit_jax.models.blocks import blockwise
from lit_jax.models.layers import Activation, Compute, Dense, LayerNorm, activate
from lit_jax.models.pixels import Colour, Pixels, cut_patches, normalise

_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class MixerSpec:
    width: int
    depth: int
    token_mlp_width: int
    mlp_width: int
    size: int
    patch: int
    activation: Activation = "gelu_tanh"
    mean: Colour = (0.5, 0.5, 0.5)
    std: Colour = (0.5, 0.5, 0.5)
    kind: Literal["mixer"] = "mixer"

    @property
    def grid(self) -> int:
        return self.size // self.patch


class MixerBlock(nnx.Module):
    def __init__(self, spec: MixerSpec, rngs: nnx.Rngs) -> None:
        self.activation = spec.activation
        gain = (2 * spec.depth) ** -0.5  # so that a random stack's output does not grow with its depth
        self.token_norm = LayerNorm(spec.width, _EPSILON)
        self.mlp_norm = LayerNorm(spec.width, _EPSILON)
        self.token_up = Dense(spec.grid**2, spec.token_mlp_width, rngs)
        self.token_down = Dense(spec.token_mlp_width, spec.grid**2, rngs, gain=gain)
        self.up = Dense(spec.width, spec.mlp_width, rngs)
        self.down = Dense(spec.mlp_width, spec.width, rngs, gain=gain)

    def __call__(self, x: Float[Array, "n patches width"]) -> Float[Array, "n patches width"]:
        across_patches = self.token_up(self.token_norm(x).mT)
        x += self.token_down(activate(self.activation, across_patches)).mT
        across_channels = self.up(self.mlp_norm(x))
        return x + self.down(activate(self.activation, across_channels))


class Mixer(nnx.Module):
    BLOCKS = "blocks"

    def __init__(self, spec: MixerSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.patches = Dense(spec.patch * spec.patch * 3, spec.width, rngs)
        self.blocks = nnx.List([MixerBlock(spec, rngs) for _ in range(spec.depth)])
        self.output_norm = LayerNorm(spec.width, _EPSILON)

    def __call__(self, pixels: Pixels, compute: Compute) -> Float[Array, "n width"]:
        spec = self.spec
        run = blockwise(lambda x, block: block(x), compute.remat, compute.dtype)
        x = normalise(cut_patches(pixels, spec.patch), spec.mean, spec.std, compute)
        x = self.patches(x.reshape(pixels.shape[0], spec.grid**2, -1))
        for block in self.blocks:
            x = run(x, block)
        return self.output_norm(x).mean(axis=1, dtype=jnp.float32)
