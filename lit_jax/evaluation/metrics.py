"""Metrics of unit-length embeddings. None builds a queries x gallery array, and a tie counts against the model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from lit_jax import sharding
from lit_jax.evaluation import intervals
from lit_jax.evaluation.intervals import Estimate
from lit_jax.evaluation.results import Histograms
from lit_jax.runtime import hosts
from lit_jax.search import hubs

Embeddings = Float[np.ndarray, "n d"]
Features = Float[np.ndarray, "n width"]  # a tower's output, before any head
Labels = Int[np.ndarray, " n"]  # from 0

_SCORES_AT_ONCE = 1 << 24  # on a device
_NEGATIVES, _BINS = 50_000, 60


class Logits(NamedTuple):
    """How cosines become logits. A model with a bias has the sigmoid loss."""

    scale: float
    bias: float | None = None


class Ranking(NamedTuple):
    rank: Labels  # from 1, of the best item that has the query's label
    rival: Labels  # the best item that has another label
    negatives: Float[np.ndarray, " n"]  # over all such items: the logits' log-sum-exp, or their sigmoid loss


class EmbeddedPairs(NamedTuple):
    """Each image once, and any number of captions for each."""

    images: Embeddings
    group: Labels  # of each image
    texts: Embeddings
    image: Labels  # of each text


def retrieval(
    pairs: EmbeddedPairs, logits: Logits | None = None, mesh: Mesh | None = None
) -> tuple[dict[str, Estimate], Ranking]:
    """Recall at 1, 5 and 10 and the mean and median rank, both ways. Any item of a query's group is a hit.

    With `logits`, also the contrastive loss of the whole set as one batch. The ranking is that from text to image.
    """
    text_group = pairs.group[pairs.image]
    images, texts = (pairs.images, pairs.group), (pairs.texts, text_group)
    of_texts, of_images = rank(*texts, *images, logits, mesh), rank(*images, *texts, logits, mesh)
    found: dict[str, Estimate] = {}
    for way, ranking, groups in (("text_to_image", of_texts, text_group), ("image_to_text", of_images, pairs.group)):
        found |= {f"{way}_r{k}": intervals.share(ranking.rank <= k, groups) for k in (1, 5, 10)}
        found[f"{way}_mean_rank"] = intervals.mean(ranking.rank, groups, least=1)
        found[f"{way}_median_rank"] = intervals.median(ranking.rank, groups)
    if logits is not None:
        own = logits.scale * cosines(pairs.texts, np.arange(len(pairs.texts)), pairs.images, pairs.image).astype(float)
        if logits.bias is None:
            losses = np.logaddexp(0, np.stack([of_texts.negatives, of_images.negatives[pairs.image]]) - own).mean(0)
        else:
            losses = np.logaddexp(0, -own - logits.bias) + of_texts.negatives
        found["validation_loss"] = intervals.mean(losses, text_group, least=0)
    return found, of_texts


def hub_corrected(
    pairs: EmbeddedPairs, reference_images: Embeddings, reference_texts: Embeddings, mesh: Mesh | None = None
) -> dict[str, Estimate]:
    """Recall at 1, 5 and 10, both ways, when items are ranked by their cosine less their hub bias."""
    text_group = pairs.group[pairs.image]
    to_images = hubs.extend(pairs.texts, pairs.images, hubs.bias(pairs.images, reference_texts, "image"))
    to_texts = hubs.extend(pairs.images, pairs.texts, hubs.bias(pairs.texts, reference_images, "text"))
    found: dict[str, Estimate] = {}
    for way, (queries, items), groups, item_groups in (
        ("text_to_image", to_images, text_group, pairs.group),
        ("image_to_text", to_texts, pairs.group, text_group),
    ):
        ranks = rank(queries, groups, items, item_groups, mesh=mesh).rank
        found |= {f"hub_corrected_{way}_r{k}": intervals.share(ranks <= k, groups) for k in (1, 5, 10)}
    return found


def zero_shot(
    images: Embeddings, image: Labels, label: Labels, classes: Embeddings, names: Sequence[str], mesh: Mesh | None
) -> tuple[dict[str, Estimate], Ranking]:
    """Top-1, top-5 and mean per-class accuracy. `label[i]` is a right class of `image[i]`, which may have several.

    Classes of one name, such as ImageNet's two of "missile", tie whatever the model. They stay separate and share the
    places that they tie for, which is what any way of breaking the tie gives on average.
    """
    _, name, copies = np.unique(names, return_inverse=True, return_counts=True)
    ranking = rank(images[image], name[label], classes, name, mesh=mesh)

    def credit(k: int) -> Float[np.ndarray, " images"]:
        return np.bincount(image, np.clip((k + 1 - ranking.rank) / copies[name[label]], 0, 1)).clip(max=1)

    found = {f"zero_shot_top{k}": intervals.share(credit(k)) for k in (1, 5)}
    if len(image) == len(images):
        found["zero_shot_mean_per_class"] = intervals.share_per_class(credit(1), label)
    return found, ranking


def rank(
    queries: Embeddings,
    query_labels: Labels,
    gallery: Embeddings,
    gallery_labels: Labels,
    logits: Logits | None = None,
    mesh: Mesh | None = None,
) -> Ranking:
    """Ranks the gallery for each query. The queries are split over the hosts, and then over each host's devices."""
    if not (np.isfinite(queries).all() and np.isfinite(gallery).all()):
        raise ValueError("Embeddings that are not finite cannot be ranked.")
    mesh, size = sharding.local_mesh(mesh), _round_up(len(gallery))
    on_devices = sharding.replicate((hosts.pad(gallery, size), hosts.pad(gallery_labels, size, -1)), mesh)
    ranker = _ranker(mesh, row_by_row=jax.default_backend() == "cpu")  # one row's scores stay in a CPU's cache

    def work(mine: Labels) -> list[np.ndarray]:
        rows = mesh.size * min(_round_up(-(-len(mine) // mesh.size)), max(1, _SCORES_AT_ONCE // size))
        found = [np.zeros(len(mine), dtype) for dtype in (np.int32, np.int32, np.float32)]
        for first in range(0, len(mine), rows):
            chosen = mine[first : first + rows]
            chunk = sharding.distribute([hosts.pad(x[chosen], rows) for x in (queries, query_labels)], mesh)
            for whole, part in zip(found, ranker(*chunk, *on_devices, logits), strict=True):
                whole[first : first + rows] = np.asarray(part)[: len(chosen)]
        return found

    return Ranking(*hosts.shared(len(queries), work))


@functools.cache
def _ranker(mesh: Mesh, row_by_row: bool) -> Callable[..., tuple[Array, Array, Array]]:
    def on_a_device(queries: Array, labels: Array, gallery: Array, gallery_labels: Array, logits: Logits | None) -> Any:
        def one(row: tuple[Array, Array]) -> tuple[Array, Array, Array]:
            scores, right = row[0], row[1] == gallery_labels
            wrong = jnp.where(right | (gallery_labels < 0), -jnp.inf, scores)
            place = 1 + jnp.sum(wrong >= jnp.where(right, scores, -jnp.inf).max())
            rival = jnp.where(wrong == wrong.max(), jnp.arange(wrong.size), wrong.size).min()  # argmax is slower
            if logits is None:
                return place, rival, jnp.zeros(())
            if logits.bias is None:
                return place, rival, jax.nn.logsumexp(logits.scale * wrong)
            return place, rival, jax.nn.softplus(logits.scale * wrong + logits.bias).sum()

        rows = jnp.matmul(queries, gallery.T, precision="highest"), labels
        return jax.lax.map(one, rows) if row_by_row else jax.vmap(one)(rows)

    split, whole = sharding.by_rows(mesh).spec, sharding.everywhere(mesh).spec
    return jax.jit(jax.shard_map(on_a_device, mesh=mesh, in_specs=(split, split, whole, whole, whole), out_specs=split))


def _round_up(count: int) -> int:
    """Rounds up to one of a few sizes, so that a hundred languages do not compile a hundred programs."""
    step = max(128, 1 << max(0, count.bit_length() - 4))
    return max(1, -(-count // step)) * step


def cosines(left: Embeddings, left_rows: Labels, right: Embeddings, right_rows: Labels) -> Float[np.ndarray, " n"]:
    """The cosine of each `left[left_rows[i]]` with `right[right_rows[i]]`, in chunks to save memory."""
    chunks = (slice(first, first + 4096) for first in range(0, max(1, len(left_rows)), 4096))
    return np.concatenate([np.einsum("nd,nd->n", left[left_rows[c]], right[right_rows[c]]) for c in chunks])


def histograms(
    positive: Float[np.ndarray, " pairs"], left: Embeddings, left_labels: Labels, right: Embeddings, labels: Labels
) -> Histograms:
    """Histograms of the `positive` cosines, and of the cosines of random rows whose labels differ."""
    rng = np.random.default_rng(0)
    i, j = (rng.integers(len(side), size=min(_NEGATIVES, len(left) * len(right))) for side in (left, right))
    differ = left_labels[i] != labels[j]
    negative = cosines(left, i[differ], right, j[differ])
    both = np.concatenate([positive, negative])
    edges = np.linspace(float(both.min()) - 1e-3, float(both.max()) + 1e-3, _BINS + 1)
    return Histograms(edges.tolist(), *(np.histogram(values, edges)[0].tolist() for values in (positive, negative)))


def auroc(scores: Float[np.ndarray, " n"], positive: Bool[np.ndarray, " n"]) -> float:
    """The area under the ROC curve: the chance that a positive scores above a negative, with ties as a half."""
    negatives = np.sort(scores[~positive])
    below = np.searchsorted(negatives, scores[positive], "left") + np.searchsorted(negatives, scores[positive], "right")
    return float(below.mean() / (2 * len(negatives)))
