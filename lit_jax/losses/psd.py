"""Progressive self-distillation: soft targets from the model itself, for a growing fraction of each batch.

This file chooses the rows and the teacher. The targets are `cross_entropy.Teacher.log_soft_targets`.
"""

import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, Real

from lit_jax.losses import tiled
from lit_jax.losses.cross_entropy import Targets, Teacher, cross_entropy
from lit_jax.losses.tiled import Embeddings, Scalar, Tiling

Schedule = Literal["cosine", "linear", "step", "constant"]


@functools.partial(jax.jit, static_argnames=("targets", "mesh", "per_device", "tile"))
def self_distillation_loss(
    image: Embeddings,
    text: Embeddings,
    scale: Scalar,
    alpha: Scalar = 0.5,
    aligned: Bool[ArrayLike, " n"] | None = None,
    teacher_temperature: Scalar = 0.1,
    targets: Targets = "swapped",
    *,
    valid: Bool[ArrayLike, " n"] | None = None,
    groups: Int[ArrayLike, " n"] | None = None,
    captions: Int[ArrayLike, " n"] | None = None,
    mesh: Mesh | None = None,
    per_device: bool = False,
    tile: int = tiled.TILE,
) -> Float[Array, ""]:
    """Progressive self-distillation (Andonian, Chen and Hamid, 2022).

        ½ [alpha · mean over aligned rows of (H_image + H_text) + (1 - alpha) · mean over the others of the same]

    Aligned rows, by default the first ⌊alpha·n⌋, have one-hot targets. The others take theirs, without a gradient, from
    R = softmax over rows of S / u and C = softmax over rows of Sᵀ / u, where u is the teacher's temperature:

        targets   image row i          text row i
        swapped   C[i, :]              R[i, :]              the paper's equation 4
        column    C[:, i], rescaled    R[:, i], rescaled    its prose and figure 2; the rescaling is ours
        forward   R[i, :]              C[i, :]              its weaker baseline

    The paper has no ½. With it, alpha = 1 is `softmax_loss`.
    """
    if targets not in get_args(Targets):
        raise ValueError(f"targets must be one of {', '.join(get_args(Targets))}, not {targets!r}.")
    table = tiled.masks(len(image), valid, groups, captions)
    if aligned is None:
        aligned = aligned_rows(table["index"], alpha, table["valid"])
    one_hot = tiled.per_row("aligned", aligned, len(image)).astype(bool)
    table["hard"] = tiled.mean_weights(table["valid"] & one_hot) * alpha
    table["soft"] = tiled.mean_weights(table["valid"] & ~one_hot) * (1 - alpha)
    teacher = Teacher("image", "text", 1 / teacher_temperature, targets)
    return cross_entropy(image, text, scale, table, teacher, Tiling(mesh, per_device, tile))


def aligned_share(
    step: Int[ArrayLike, ""], steps: int, start: float = 0.8, end: float = 0.2, schedule: Schedule = "cosine"
) -> Float[Array, ""]:
    """The fraction of each batch that keeps one-hot targets: PSD's alpha.

    The schedule `step` drops half-way, and `constant` stays at `start`.
    """
    progress = jnp.minimum(jnp.asarray(step) / steps, 1)
    fallen = {
        "cosine": (1 - jnp.cos(jnp.pi * progress)) / 2,
        "linear": progress,
        "step": jnp.where(progress < 0.5, 0.0, 1.0),
        "constant": 0 * progress,
    }[schedule]
    return start + (end - start) * fallen


def aligned_rows(
    lots: Real[Array, " n"], alpha: Float[ArrayLike, ""], valid: Bool[Array, " n"] | None = None
) -> Bool[Array, " n"]:
    """The ⌊alpha·n⌋ valid rows with the lowest lots. Uniform random lots give the paper's dynamic split."""
    valid = jnp.ones(len(lots), bool) if valid is None else valid
    # In float32, 0.7 · 10 is a hair under 7.
    count = jnp.floor(alpha * valid.sum() * (1 + 2.0**-22))
    order = jnp.argsort(jnp.where(valid, lots, jnp.inf))
    return valid & jnp.zeros_like(valid).at[order].set(jnp.arange(len(lots)) < count, unique_indices=True)


def dynamic_split(key: Key[Array, ""], step: Int[ArrayLike, ""], alpha: Scalar, valid: Bool[Array, " n"]) -> Array:
    """The aligned rows, drawn anew for each batch."""
    return aligned_rows(jax.random.uniform(jax.random.fold_in(key, step), valid.shape), alpha, valid)


def static_split(key: Key[Array, ""], epoch: Int[Array, " n"], example: Int[Array, " n"], alpha: Scalar) -> Array:
    """The aligned rows, from a split of the data set that is drawn anew for each epoch."""

    def lot(epoch: Array, example: Array) -> Array:
        return jax.random.uniform(jax.random.fold_in(jax.random.fold_in(key, epoch), example))

    return jax.vmap(lot)(epoch, example) < alpha
