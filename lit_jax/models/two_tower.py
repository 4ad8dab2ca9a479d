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
from lit_jax.models.custom import CustomImageSpec, CustomTextSpec, ExternalSpec
from lit_jax.models.heads import HeadSpec
from lit_jax.models.layers import Compute, Dropout, unit_length
from lit_jax.models.mixer import MixerSpec
from lit_jax.models.registry import HEADS, IMAGE_TOWERS, TEXT_TOWERS
from lit_jax.models.resnet import ResNetSpec
from lit_jax.models.text import TextSpec
from lit_jax.models.vit import ViTSpec

Weights = dict[str, Any]  # NumPy or JAX arrays, or their shapes


ImageSpec = ViTSpec | ResNetSpec | MixerSpec | ExternalSpec | CustomImageSpec
AnyTextSpec = TextSpec | CustomTextSpec
Part = ImageSpec | AnyTextSpec | HeadSpec
PARTS = {"image": IMAGE_TOWERS, "text": TEXT_TOWERS, "image_head": HEADS, "text_head": HEADS}


@dataclasses.dataclass(frozen=True)
class TwoTowerSpec:
    image: ImageSpec
    text: AnyTextSpec
    image_head: HeadSpec
    text_head: HeadSpec
    logit_bias: bool = False  # the sigmoid loss learns one


def image_features(spec: ImageSpec, weights: Weights, pixels: Array, compute: Compute) -> Float[Array, "n width"]:
    with compute.products():
        return _bind("image", spec, weights)(pixels, compute).astype(jnp.float32)


def text_features(
    spec: AnyTextSpec, weights: Weights, text: PackedText, compute: Compute, dropout: Dropout | None = None
) -> Float[Array, "n width"]:
    with compute.products():
        return _bind("text", spec, weights)(text, compute, dropout or Dropout()).astype(jnp.float32)


def project(spec: TwoTowerSpec, weights: Weights, side: Literal["image", "text"], features: Array) -> Array:
    """One side's features through its head, to unit length, always in float32."""
    with Compute().products():
        head = _bind(f"{side}_head", getattr(spec, f"{side}_head"), weights)
        return unit_length(head(features.astype(jnp.float32)))


def part_of(weights: Weights, part: str) -> Weights:
    return {name: weight for name, weight in weights.items() if name.startswith(f"{part}.")}


def in_blocks(spec: TwoTowerSpec, name: str) -> bool:
    """True for a weight that its tower takes as a `Shard`, and gathers when it reaches the block."""
    part, _, path = name.partition(".")
    blocks = vars(PARTS[part].of(getattr(spec, part))).get("BLOCKS")  # a user's subclass may run them in its own way
    return blocks is not None and path.startswith(f"{blocks}.")


def random_weights(part: str, spec: Part, seed: int) -> Weights:
    key = jax.random.fold_in(jax.random.key(seed), list(PARTS).index(part))
    return _flatten(part, nnx.state(PARTS[part].of(spec)(spec, nnx.Rngs(params=key))))


def part_shapes(part: str, spec: Part) -> Weights:
    return _flatten(part, _skeleton(PARTS[part].of(spec), spec)[1])


def shapes(spec: TwoTowerSpec) -> Weights:
    """Every weight of the model, as a `ShapeDtypeStruct`."""
    scalars = ["log_scale", "logit_bias"] if spec.logit_bias else ["log_scale"]
    parts = {name: shape for part in PARTS for name, shape in part_shapes(part, getattr(spec, part)).items()}
    return parts | {name: jax.ShapeDtypeStruct((), jnp.float32) for name in scalars}


def output_width(part: str, spec: Part, example: Any, *settings: Any) -> int:
    """The width of a module's output, found by tracing it on the shapes of a batch of one."""
    output = jax.eval_shape(
        lambda weights, x: _bind(part, spec, weights)(x, *settings), part_shapes(part, spec), example
    )
    if len(shape := list(getattr(output, "shape", ()))) != 2 or shape[0] != 1:
        raise InputError(f"{PARTS[part].of(spec).__name__} must return [n, width], but gives {shape} for n = 1.")
    return shape[1]


@functools.cache
def _skeleton(module: Any, spec: Part) -> tuple[Any, nnx.State]:
    graph, weights = nnx.split(nnx.eval_shape(lambda: module(spec, nnx.Rngs(0))))
    if other := [".".join(map(str, path)) for path, x in nnx.to_flat_state(weights) if not isinstance(x, nnx.Param)]:
        raise InputError(
            f"{module.__name__}.{other[0]} is not an nnx.Param. A tower or head can hold no other state, such as "
            "BatchNorm's statistics or Dropout's keys, because a step must not depend on how its batch is split."
        )
    return graph, weights


def _name(part: str, path: tuple[Any, ...]) -> str:
    return ".".join([part, *map(str, path)])


def _flatten(part: str, state: nnx.State) -> Weights:
    return {_name(part, path): variable.get_value() for path, variable in nnx.to_flat_state(state)}


def _bind(part: str, spec: Part, weights: Weights) -> Any:
    graph, state = _skeleton(PARTS[part].of(spec), spec)
    state = nnx.map_state(lambda path, _: nnx.Param(jax.tree.map(jnp.asarray, weights[_name(part, path)])), state)
    return nnx.merge(graph, state)
