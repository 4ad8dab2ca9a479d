"""Distillation from a separate, frozen teacher."""

import functools

import jax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from lit_jax.losses import tiled
from lit_jax.losses.cross_entropy import Teacher, cross_entropy
from lit_jax.losses.tiled import Embeddings, Scalar, Tiling


@functools.partial(jax.jit, static_argnames=("mesh", "per_device", "tile"))
def distillation_loss(
    image: Embeddings,
    text: Embeddings,
    scale: Scalar,
    teacher_image: Float[Array, "n e"],
    teacher_text: Float[Array, "n e"],
    teacher_scale: Scalar,
    weight: Scalar = 1.0,
    *,
    valid: Bool[ArrayLike, " n"] | None = None,
    groups: Int[ArrayLike, " n"] | None = None,
    captions: Int[ArrayLike, " n"] | None = None,
    mesh: Mesh | None = None,
    per_device: bool = False,
    tile: int = tiled.TILE,
) -> Float[Array, ""]:
    """`softmax_loss`, plus `weight` times the same cross-entropies against a teacher's softmax rows.

    The teacher may have any width, and gets no gradient.
    """
    table = tiled.masks(len(image), valid, groups, captions)
    table["hard"] = tiled.mean_weights(table["valid"])
    table["soft"] = table["hard"] * weight
    table["teacher_image"], table["teacher_text"] = tiled.embeddings(teacher_image, teacher_text, table["valid"])
    teacher = Teacher("teacher_image", "teacher_text", teacher_scale, "forward")
    return cross_entropy(image, text, scale, table, teacher, Tiling(mesh, per_device, tile))
