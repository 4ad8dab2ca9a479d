"""The pairs that a model finds least aligned, for cleaning the data."""

import numpy as np
from jaxtyping import Float

from input_pipeline.pairs import Indices, Pairs
from lit_jax.evaluation.embedding import embed_captions, embed_images
from lit_jax.evaluation.results import LeastAligned, Pair
from lit_jax.features import Sides
from lit_jax.model import Model

PAIRS_AT_ONCE = 8192
IN_THE_REPORT = 12  # pairs


def cosines(model: Model, features: Sides, pairs: Pairs, rows: Indices) -> Float[np.ndarray, " rows"]:
    """Returns the cosine of each row's caption with its own image, and NaN where that is unreadable."""
    numbers, place = np.unique(pairs.picture[rows], return_inverse=True)
    images, readable = embed_images(model, features.image, pairs.pictures, numbers)
    texts = embed_captions(model, features.text, pairs.captions.take(rows))
    return np.where(readable[place], np.sum(images[place] * texts, axis=1), np.nan)


def least_aligned(pairs: Pairs, cosine: Float[np.ndarray, " pairs"], count: int = IN_THE_REPORT) -> LeastAligned:
    """Returns the `count` pairs with the lowest cosines, the worst first. A pair with NaN is left out."""
    known = np.flatnonzero(np.isfinite(cosine))
    worst = known[np.argsort(cosine[known], kind="stable")[:count]]
    found = [Pair(int(pairs.picture[row]), pairs.captions[row].as_py(), float(cosine[row])) for row in worst.tolist()]
    return LeastAligned(pairs.pictures, found)
