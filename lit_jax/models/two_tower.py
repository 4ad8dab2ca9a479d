"""Two towers, their heads and the temperature.

Outside this package a model is a spec and a flat dict of weights, named like `text.encoder.blocks.0.query.kernel`.
Locking, learning rates, checkpoints and files all go by those names.
"""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from input_pipeline.errors import InputError
from input_pipeline.text.packing import PackedText
from lit_jax.models.layers import ACTIVATIONS, Compute, Dense, Dropout, unit_length
from lit_jax.models.mixer import Mixer, MixerSpec
from lit_jax.models.resnet import ResNet, ResNetSpec
from lit_jax.models.text import TextSpec, TextTransformer
from lit_jax.models.vit import ViT, ViTSpec

Weights = dict[str, Any]  # NumPy or JAX arrays, or their shapes


@dataclasses.dataclass(frozen=True)
class ExternalSpec:
    """In place of an image tower: the user computed the images' features elsewhere. It has no weights."""

    width: int
    kind: Literal["external"] = "external"


ImageSpec = ViTSpec | ResNetSpec | MixerSpec | ExternalSpec


@dataclasses.dataclass(frozen=True)
class HeadSpec:
    kind: Literal["none", "linear", "mlp"]
    inputs: int
    outputs: int
    bias: bool = False


@dataclasses.dataclass(frozen=True)
class TwoTowerSpec:
    image: ImageSpec
    text: TextSpec
    image_head: HeadSpec
    text_head: HeadSpec
    logit_bias: bool = False  # the sigmoid loss learns one


class External(nnx.Module):
    def __init__(self, spec: ExternalSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec

    def __call__(self, pixels: Array, compute: Compute) -> Array:
        raise InputError(
            "This model was trained on image embeddings computed elsewhere, and has no image tower. "
            'Embed pictures in the same way, and pass the result to model.project("image", features).'
        )


class Head(nnx.Module):
    """From a tower's features to the shared space, at unit length."""

    def __init__(self, spec: HeadSpec, rngs: nnx.Rngs) -> None:
        self.hidden = Dense(spec.inputs, spec.inputs, rngs, spec.bias) if spec.kind == "mlp" else None
        self.out = None if spec.kind == "none" else Dense(spec.inputs, spec.outputs, rngs, spec.bias)

    def __call__(self, features: Float[Array, "n inputs"]) -> Float[Array, "n outputs"]:
        x = features.astype(jnp.float32)
        if self.hidden is not None:
            x = ACTIVATIONS["gelu"](self.hidden(x))
        return unit_length(x if self.out is None else self.out(x))


Part = ImageSpec | TextSpec | HeadSpec
MODULES: dict[type, Any] = {
    ViTSpec: ViT,
    ResNetSpec: ResNet,
    MixerSpec: Mixer,
    ExternalSpec: External,
    TextSpec: TextTransformer,
    HeadSpec: Head,
}
PARTS = ("image", "text", "image_head", "text_head")


def image_features(spec: ImageSpec, weights: Weights, pixels: Array, compute: Compute) -> Float[Array, "n width"]:
    with compute.products():
        return _bind("image", spec, weights)(pixels, compute)


def text_features(
    spec: TextSpec, weights: Weights, text: PackedText, compute: Compute, dropout: Dropout | None = None
) -> Float[Array, "n width"]:
    with compute.products():
        return _bind("text", spec, weights)(text, compute, dropout or Dropout())


def project(spec: TwoTowerSpec, weights: Weights, side: Literal["image", "text"], features: Array) -> Array:
    """One side's features through its head, always in float32."""
    with Compute().products():
        return _bind(f"{side}_head", getattr(spec, f"{side}_head"), weights)(features)


def part_of(weights: Weights, part: str) -> Weights:
    return {name: weight for name, weight in weights.items() if name.startswith(f"{part}.")}


def random_weights(part: str, spec: Part, seed: int) -> Weights:
    key = jax.random.fold_in(jax.random.key(seed), PARTS.index(part))
    return _flatten(part, nnx.state(MODULES[type(spec)](spec, nnx.Rngs(params=key))))


def part_shapes(part: str, spec: Part) -> Weights:
    return _flatten(part, _skeleton(spec)[1])


def shapes(spec: TwoTowerSpec) -> Weights:
    """Every weight of the model, as a `ShapeDtypeStruct`."""
    scalars = ["log_scale", "logit_bias"] if spec.logit_bias else ["log_scale"]
    parts = {name: shape for part in PARTS for name, shape in part_shapes(part, getattr(spec, part)).items()}
    return parts | {name: jax.ShapeDtypeStruct((), jnp.float32) for name in scalars}


@functools.cache
def _skeleton(spec: Part) -> tuple[Any, nnx.State]:
    return nnx.split(nnx.eval_shape(lambda: MODULES[type(spec)](spec, nnx.Rngs(0))))


def _name(part: str, path: tuple[Any, ...]) -> str:
    return ".".join([part, *map(str, path)])


def _flatten(part: str, state: nnx.State) -> Weights:
    return {_name(part, path): variable.get_value() for path, variable in nnx.to_flat_state(state)}


def _bind(part: str, spec: Part, weights: Weights) -> Any:
    graph, state = _skeleton(spec)
    return nnx.merge(graph, nnx.map_state(lambda path, _: nnx.Param(jnp.asarray(weights[_name(part, path)])), state))
