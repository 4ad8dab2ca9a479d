"""Each loss as its paper writes it, on the whole N x N matrix. The tests hold the tiled losses to these.

`valid`, `groups` and `captions` mask entries as in the tiled losses. All is computed in the precision of the inputs.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from lit_jax.losses.tiled import Embeddings

Scalar = Float[Array, ""]
Matrix = Float[Array, "n n"]


def softmax(image: Embeddings, text: Embeddings, scale: Scalar, **masks: Array) -> Array:
    """LiT and CLIP: the mean cross-entropy of rows and columns against the identity."""
    one_hot = jnp.eye(len(image))
    return _mean(_cross_entropies(scale * image @ text.T, one_hot, one_hot, _mask(**masks)), masks["valid"]) / 2


def sigmoid(image: Embeddings, text: Embeddings, scale: Scalar, bias: Scalar, **masks: Array) -> Array:
    """SigLIP: a binary classification of every image against every text."""
    labels = 2 * jnp.eye(len(image)) - 1
    return (jax.nn.softplus(-labels * (scale * image @ text.T + bias)) * _mask(**masks)).sum() / masks["valid"].sum()


def psd(
    image: Embeddings,
    text: Embeddings,
    scale: Scalar,
    alpha: Scalar,
    aligned: Array,
    u: Scalar,
    targets: str,
    **masks: Array,
) -> Array:
    """PSD: one-hot targets for the aligned rows, and for the others the model's own softmaxes at temperature u."""
    cosines, mask, valid, one_hot = image @ text.T, _mask(**masks), masks["valid"], jnp.eye(len(image))
    r, c = _soft_targets(cosines / u, mask), _soft_targets(cosines.T / u, mask)
    columns = [x.T / jnp.where(valid, x.sum(0), 1)[:, None] for x in (c, r)]
    of_image, of_text = {"swapped": [c, r], "column": columns, "forward": [r, c]}[targets]
    hard = _cross_entropies(scale * cosines, one_hot, one_hot, mask)
    soft = _cross_entropies(scale * cosines, of_image, of_text, mask)
    return (alpha * _mean(hard, valid & aligned) + (1 - alpha) * _mean(soft, valid & ~aligned)) / 2


def distill(
    image: Embeddings,
    text: Embeddings,
    scale: Scalar,
    teacher_image: Array,
    teacher_text: Array,
    teacher_scale: Scalar,
    weight: Scalar,
    **masks: Array,
) -> Array:
    """The softmax loss, plus the same cross-entropies against a separate teacher's softmaxes."""
    teacher, mask = teacher_scale * teacher_image @ teacher_text.T, _mask(**masks)
    soft = _cross_entropies(scale * image @ text.T, _soft_targets(teacher, mask), _soft_targets(teacher.T, mask), mask)
    return softmax(image, text, scale, **masks) + weight * _mean(soft, masks["valid"]) / 2


def regression(image: Embeddings, text: Embeddings, **masks: Array) -> Array:
    """Multilingual distillation: the mean squared distance of each text from its own image, or target."""
    distances: Matrix = jnp.square(image[:, None] - text).sum(axis=2)
    return _mean(jnp.diagonal(distances), masks["valid"])


def _mask(valid: Bool[Array, " n"], groups: Array, captions: Array | None = None) -> Bool[Array, "n n"]:
    """The entries that count: each pair itself, and those of another group and another caption."""
    negative = groups[:, None] != groups
    if captions is not None:
        negative &= captions[:, None] != captions
    return valid[:, None] & valid & (negative | jnp.eye(len(valid), dtype=bool))


def _soft_targets(logits: Matrix, mask: Array) -> Matrix:
    return jax.lax.stop_gradient(jax.nn.softmax(jnp.where(mask, logits, -1e9)) * mask)


def _cross_entropies(logits: Matrix, image_targets: Matrix, text_targets: Matrix, mask: Array) -> Float[Array, " n"]:
    """H_image + H_text of each pair."""
    by_image, by_text = (jax.nn.log_softmax(jnp.where(mask, rows, -1e9)) for rows in (logits, logits.T))
    return -(mask * (image_targets * by_image + text_targets * by_text)).sum(1)


def _mean(values: Float[Array, " n"], rows: Bool[Array, " n"]) -> Array:
    return (values * rows).sum() / jnp.maximum(rows.sum(), 1)
