"""The pairs that a model finds least aligned, for cleaning the data."""

import numpy as np
from jaxtyping import Float

from input_pipeline.embeddings.store import Store
from input_pipeline.pairs import Indices, Pairs, strings
from lit_jax.evaluation.images import embed_images
from lit_jax.evaluation.results import LeastAligned, Pair
from lit_jax.model import Model
from lit_jax.runtime import hosts, progress

_CHUNK = 8192


def cosines(model: Model, store: Store | None, pairs: Pairs, shared: bool = True) -> Float[np.ndarray, " pairs"]:
    """Each caption's cosine with its own image, and NaN where that is unreadable. All hosts may share the work."""
    by_image = np.argsort(pairs.picture, kind="stable")  # so that an image is embedded once

    def work(mine: Indices) -> list[np.ndarray]:
        found = np.empty(len(mine), np.float32)
        with progress.bar("Scoring pairs", len(mine), "pairs") as bar:
            for first in range(0, len(mine), _CHUNK):
                chosen = by_image[mine[first : first + _CHUNK]]
                numbers, place = np.unique(pairs.picture[chosen], return_inverse=True)
                images, readable = embed_images(model, store, pairs.pictures, numbers)
                texts = model.encode_texts(strings(pairs.captions.take(chosen)))
                found[first : first + _CHUNK] = np.where(readable[place], np.sum(images[place] * texts, axis=1), np.nan)
                bar.update(len(chosen))
        return [found]

    result = np.empty(len(pairs), np.float32)
    (result[by_image],) = hosts.shared(len(pairs), work) if shared else work(np.arange(len(pairs)))
    return result


def least_aligned(pairs: Pairs, cosine: Float[np.ndarray, " pairs"], count: int = 12) -> LeastAligned:
    worst = np.argsort(cosine, kind="stable")[: min(count, np.isfinite(cosine).sum())]
    found = [Pair(int(pairs.picture[i]), pairs.captions[i].as_py(), float(cosine[i])) for i in worst]
    return LeastAligned(pairs.pictures, found)


def as_rows(worst: LeastAligned) -> list[tuple[str, str, float]]:
    return [(worst.images.name(pair.image), pair.caption, round(pair.cosine, 4)) for pair in worst.pairs]
