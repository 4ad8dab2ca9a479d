"""The tiled cross-entropy under the softmax losses, against one-hot targets and a teacher's soft ones.

Each loss is a weighted sum of cross-entropies of the rows and columns of s·S, where S[i, j] is image i against text j.
The gradient at a row's logits is softmax(row) - target, so one sweep collects the log-sum-exps (`lse`) and a second
gives the value and every gradient.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lit_jax.losses import tiled
from lit_jax.losses.tiled import Embeddings, Logits, Scalar, Table, Tile, Tiling

Targets = Literal["swapped", "column", "forward"]


class Teacher(NamedTuple):
    """The source of soft targets: for PSD the model itself, at another temperature."""

    image: str  # where its embeddings are in the table
    text: str
    scale: Scalar
    targets: Targets

    def logits(self, tile: Tile) -> Logits:
        return tile.dot(self.image, self.text) * self.scale

    def log_soft_targets(self, tile: Tile) -> tuple[Logits, Logits]:
        """At [i, j]: image i's target for text j, and text j's target for image i. `column` is not yet rescaled."""
        row, column = tile
        if self.targets == "swapped":
            mirror = tile.dot(self.text, self.image) * self.scale
            return mirror - row["teacher_text_lse"][:, None], mirror - column["teacher_image_lse"]
        logits = self.logits(tile)
        over_texts, over_images = logits - row["teacher_image_lse"][:, None], logits - column["teacher_text_lse"]
        return (over_texts, over_images) if self.targets == "forward" else (over_images, over_texts)


def cross_entropy(
    image: Embeddings, text: Embeddings, scale: Scalar, table: Table, teacher: Teacher | None, tiling: Tiling
) -> Float[Array, ""]:
    """½ Σ over pairs of hard · H(one-hot) + soft · H(teacher), for the pair's image row and its text row."""
    image, text = tiled.embeddings(image, text, table["valid"])
    inputs = {"image": image, "text": text, "scale": jnp.asarray(scale, jnp.float32).reshape(())}

    fixed, scale = jax.lax.stop_gradient((table | {"image": image, "text": text}, inputs["scale"]))
    teacher = teacher and teacher._replace(scale=jax.lax.stop_gradient(teacher.scale))
    fixed |= _log_sum_exps(fixed, scale, teacher, tiling)

    def visit(tile: Tile) -> tuple[Table, Table]:
        row, column = tile
        cosine = tile.dot("image", "text")
        log_image, log_text = scale * cosine - row["image_lse"][:, None], scale * cosine - column["text_lse"]
        # The targets and the softmaxes, each times its row's weight.
        image_target = text_target = tile.diagonal * row["hard"][:, None]
        row_weight, column_weight = row["hard"] + row.get("soft", 0), column["hard"] + column.get("soft", 0)
        probabilities = row_weight[:, None] * jnp.exp(log_image) + column_weight * jnp.exp(log_text)
        if teacher:
            of_image, of_text = teacher.log_soft_targets(tile)
            image_target += row["soft"][:, None] * jnp.exp(of_image - row["image_rescale"][:, None])
            text_target += column["soft"] * jnp.exp(of_text - column["text_rescale"])
        loss = jnp.where(tile.counted, -(image_target * log_image + text_target * log_text) / 2, 0)
        gradient = jnp.where(tile.counted, (probabilities - image_target - text_target) / 2, 0)
        to_image, to_text = tile.embedding_gradients(gradient)
        return {"loss": loss.sum(1), "scale": (gradient * cosine).sum(1), "image": to_image}, {"text": to_text}

    rows, columns = tiling.sweep(visit, fixed)
    gradients = {"image": scale * rows["image"], "text": scale * columns["text"], "scale": rows["scale"].sum()}
    return tiled.with_gradients(rows["loss"].sum(), inputs, gradients)


def _log_sum_exps(table: Table, scale: Scalar, teacher: Teacher | None, tiling: Tiling) -> Table:
    """The log-sum-exp of each image's and each text's logits, the student's and the teacher's."""

    def log_sum_exps(tile: Tile, of_image: Logits, of_text: Logits) -> tuple[Array, Array]:
        of_image, of_text = (jnp.where(tile.counted, logits, tiled.NOTHING) for logits in (of_image, of_text))
        return jax.nn.logsumexp(of_image, axis=1), jax.nn.logsumexp(of_text, axis=0)

    def visit(tile: Tile) -> tuple[Table, Table]:
        by_row, by_column = {}, {}
        logits = {"": tile.dot("image", "text") * scale} | ({"teacher_": teacher.logits(tile)} if teacher else {})
        for whose, values in logits.items():
            by_row[f"{whose}image_lse"], by_column[f"{whose}text_lse"] = log_sum_exps(tile, values, values)
        return by_row, by_column

    by_row, by_column = tiling.sweep(visit, table, tiled.LOG_SUM_EXP)
    lse = by_row | by_column
    of_image = of_text = jnp.zeros_like(lse["image_lse"])
    if teacher and teacher.targets == "column":  # the only targets whose rows do not sum to 1 as they are
        of_image, of_text = tiling.sweep(
            lambda tile: log_sum_exps(tile, *teacher.log_soft_targets(tile)), table | lse, tiled.LOG_SUM_EXP
        )
    return lse | {"image_rescale": of_image, "text_rescale": of_text}
