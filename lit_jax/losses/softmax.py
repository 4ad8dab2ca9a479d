"""The softmax losses: LiT's, PSD's, and distillation from a separate teacher.

Each is a weighted sum of cross-entropies of the rows and columns of s·S, where S[i, j] is image i against text j. They
differ only in their targets. The gradient at a row's logits is softmax(row) - target, so one sweep collects the
log-sum-exps and a second gives the value and every gradient.
"""

import functools
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from lit_jax.losses import tiled
from lit_jax.losses.split import aligned_rows
from lit_jax.losses.tiled import Logits, Table, Tile, Tiling

Targets = Literal["swapped", "column", "forward"]
Embeddings = Float[Array, "n d"]
Scalar = Float[ArrayLike, ""]


@functools.partial(jax.jit, static_argnames=("mesh", "per_device", "tile"))
def softmax_loss(
    image: Embeddings,
    text: Embeddings,
    scale: Scalar,
    *,
    valid: Bool[ArrayLike, " n"] | None = None,
    groups: Int[ArrayLike, " n"] | None = None,
    mesh: Mesh | None = None,
    per_device: bool = False,
    tile: int = tiled.TILE,
) -> Float[Array, ""]:
    """The mean of the two cross-entropies of s·S against the identity (CLIP; LiT, Zhai et al., 2022)."""
    table = tiled.masks(len(image), valid, groups)
    table["hard"] = tiled.mean_weights(table["valid"])
    return _cross_entropy(image, text, scale, table, None, Tiling(mesh, per_device, tile))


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
    table = tiled.masks(len(image), valid, groups)
    if aligned is None:
        aligned = aligned_rows(table["index"], alpha, table["valid"])
    one_hot = tiled.per_row("aligned", aligned, len(image)).astype(bool)
    table["hard"] = tiled.mean_weights(table["valid"] & one_hot) * alpha
    table["soft"] = tiled.mean_weights(table["valid"] & ~one_hot) * (1 - alpha)
    teacher = _Teacher("image", "text", 1 / teacher_temperature, targets)
    return _cross_entropy(image, text, scale, table, teacher, Tiling(mesh, per_device, tile))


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
    mesh: Mesh | None = None,
    per_device: bool = False,
    tile: int = tiled.TILE,
) -> Float[Array, ""]:
    """`softmax_loss`, plus `weight` times the same cross-entropies against a teacher's softmax rows.

    The teacher may have any width, and gets no gradient.
    """
    table = tiled.masks(len(image), valid, groups)
    table["hard"] = tiled.mean_weights(table["valid"])
    table["soft"] = table["hard"] * weight
    table["teacher_image"], table["teacher_text"] = tiled.embeddings(teacher_image, teacher_text, table["valid"])
    teacher = _Teacher("teacher_image", "teacher_text", teacher_scale, "forward")
    return _cross_entropy(image, text, scale, table, teacher, Tiling(mesh, per_device, tile))


class _Teacher(NamedTuple):
    image: str  # where its embeddings are in the table
    text: str
    scale: Scalar
    targets: Targets

    def logits(self, tile: Tile) -> Logits:
        return tile.dot(self.image, self.text) * self.scale

    def log_targets(self, tile: Tile) -> tuple[Logits, Logits]:
        """At [i, j]: image i's target for text j, and text j's target for image i. `column` is not yet rescaled."""
        row, column = tile
        if self.targets == "swapped":
            mirror = tile.dot(self.text, self.image) * self.scale
            return mirror - row["teacher_text_norm"][:, None], mirror - column["teacher_image_norm"]
        logits = self.logits(tile)
        over_texts, over_images = logits - row["teacher_image_norm"][:, None], logits - column["teacher_text_norm"]
        return (over_texts, over_images) if self.targets == "forward" else (over_images, over_texts)


def _cross_entropy(
    image: Embeddings, text: Embeddings, scale: Scalar, table: Table, teacher: _Teacher | None, tiling: Tiling
) -> Float[Array, ""]:
    """½ Σ over pairs of hard · H(one-hot) + soft · H(teacher), for the pair's image row and its text row."""
    image, text = tiled.embeddings(image, text, table["valid"])
    inputs = {"image": image, "text": text, "scale": jnp.asarray(scale, jnp.float32).reshape(())}

    fixed, scale = jax.lax.stop_gradient((table | {"image": image, "text": text}, inputs["scale"]))
    teacher = teacher and teacher._replace(scale=jax.lax.stop_gradient(teacher.scale))
    fixed |= _normalisers(fixed, scale, teacher, tiling)

    def visit(tile: Tile) -> tuple[Table, Table]:
        row, column = tile
        cosine = tile.dot("image", "text")
        log_image, log_text = scale * cosine - row["image_norm"][:, None], scale * cosine - column["text_norm"]
        # The targets and the softmaxes, each times its row's weight.
        image_target = text_target = tile.diagonal * row["hard"][:, None]
        row_weight, column_weight = row["hard"] + row.get("soft", 0), column["hard"] + column.get("soft", 0)
        probabilities = row_weight[:, None] * jnp.exp(log_image) + column_weight * jnp.exp(log_text)
        if teacher:
            of_image, of_text = teacher.log_targets(tile)
            image_target += row["soft"][:, None] * jnp.exp(of_image - row["image_rescale"][:, None])
            text_target += column["soft"] * jnp.exp(of_text - column["text_rescale"])
        loss = jnp.where(tile.counted, -(image_target * log_image + text_target * log_text) / 2, 0)
        gradient = jnp.where(tile.counted, (probabilities - image_target - text_target) / 2, 0)
        to_image, to_text = tile.embedding_gradients(gradient)
        return {"loss": loss.sum(1), "scale": (gradient * cosine).sum(1), "image": to_image}, {"text": to_text}

    rows, columns = tiling.sweep(visit, fixed)
    gradients = {"image": scale * rows["image"], "text": scale * columns["text"], "scale": rows["scale"].sum()}
    return tiled.with_gradients(rows["loss"].sum(), inputs, gradients)


def _normalisers(table: Table, scale: Scalar, teacher: _Teacher | None, tiling: Tiling) -> Table:
    """The log-sum-exp of each image's and each text's logits, the student's and the teacher's."""

    def log_sum_exps(tile: Tile, of_image: Logits, of_text: Logits) -> tuple[Array, Array]:
        of_image, of_text = (jnp.where(tile.counted, logits, tiled.NOTHING) for logits in (of_image, of_text))
        return jax.nn.logsumexp(of_image, axis=1), jax.nn.logsumexp(of_text, axis=0)

    def visit(tile: Tile) -> tuple[Table, Table]:
        by_row, by_column = {}, {}
        logits = {"": tile.dot("image", "text") * scale} | ({"teacher_": teacher.logits(tile)} if teacher else {})
        for whose, values in logits.items():
            by_row[f"{whose}image_norm"], by_column[f"{whose}text_norm"] = log_sum_exps(tile, values, values)
        return by_row, by_column

    by_row, by_column = tiling.sweep(visit, table, tiled.LOG_SUM_EXP)
    norms = by_row | by_column
    of_image = of_text = jnp.zeros_like(norms["image_norm"])
    if teacher and teacher.targets == "column":  # the only targets whose rows do not sum to 1 as they are
        of_image, of_text = tiling.sweep(
            lambda tile: log_sum_exps(tile, *teacher.log_targets(tile)), table | norms, tiled.LOG_SUM_EXP
        )
    return norms | {"image_rescale": of_image, "text_rescale": of_text}
