"""Hub correction, or nearest neighbour normalization (NNN, arXiv 2410.24114).

Some items are near every query. An item's bias is 0.6 times its mean cosine with its nearest reference queries, and a
search ranks by the cosine less the bias. The reference queries come from training data.
"""

import numpy as np
from jaxtyping import Float

from input_pipeline.errors import InputError
from lit_jax.search.layout import Embeddings

WEIGHT = 0.6
NEIGHBOURS = {"image": 16, "text": 8}  # by the items' side: 16 captions for an image, and 8 images for a caption
_SCORES_AT_ONCE = 1 << 23

Bias = Float[np.ndarray, " n"]


def bias(items: Embeddings, reference: Embeddings, side: str = "image") -> Bias:
    """Computes the bias of each unit-length item of `side`, from unit-length reference queries of the other side."""
    reference = np.asarray(reference)
    has_shape = reference.shape[1:] == items.shape[1:] and len(reference) > 0
    if reference.dtype.kind != "f" or not has_shape or not np.isfinite(reference).all():
        found = f"{reference.dtype} {list(reference.shape)}"
        raise InputError(f"A hub reference must be embeddings, as finite floats [n, {items.shape[1]}], not {found}.")
    k = min(NEIGHBOURS[side], len(reference))
    step = max(1, _SCORES_AT_ONCE // len(reference))
    means = np.zeros(len(items), np.float32)
    for first in range(0, len(items), step):
        cosines = items[first : first + step] @ reference.T
        cosines.partition(-k, axis=1)
        means[first : first + step] = cosines[:, -k:].mean(axis=1)
    return WEIGHT * means


def extend(queries: Embeddings, items: Embeddings, of_items: Bias) -> tuple[Embeddings, Embeddings]:
    """Gives both one more dimension, so that their inner products are the corrected scores."""
    return np.pad(queries, [(0, 0), (0, 1)], constant_values=1), np.column_stack([items, -of_items])
