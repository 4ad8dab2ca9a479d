"""Each query's best rows, exactly, in one pass over the embeddings."""

import numpy as np
from jaxtyping import Float, Int

from input_pipeline.errors import InputError
from lit_jax.search import layout
from lit_jax.search.hubs import Bias
from lit_jax.search.layout import Embeddings, Mask
from lit_jax.search.reading import InMemory, Reader

QUERIES_AT_ONCE = 512

Scores = Float[np.ndarray, "queries k"]
Rows = Int[np.ndarray, "queries k"]


def best_rows(
    queries: Embeddings, contents: Reader | InMemory, k: int, allowed: Mask | None, bias: Bias | None
) -> tuple[Scores, Rows]:
    """Ranks the `allowed` rows by their cosine less their `bias`, and returns the first `k` with those scores."""
    scores = np.zeros((len(queries), 0), np.float32)
    rows = np.zeros((len(queries), 0), np.int64)
    blocks = np.array_split(queries, 1 + len(queries) // QUERIES_AT_ONCE)
    # Fewer queries leave room for more rows in a matrix of scores.
    rows_at_once = layout.CHUNK * max(1, QUERIES_AT_ONCE // max(1, len(queries)))

    first = 0
    for chunk, lengths in contents.chunks(rows_at_once):
        if chunk.shape[1] != queries.shape[1]:
            raise InputError(f"The index is {chunk.shape[1]} wide, but this model's space {queries.shape[1]}.")
        here = slice(first, first + len(chunk))
        candidates = np.arange(len(chunk))
        if allowed is not None:
            candidates = candidates[allowed[here]]

        chunk_scores, chunk_rows = [], []
        for block in blocks:
            block_scores = block @ chunk.T
            block_scores /= lengths
            if bias is not None:
                block_scores -= bias[here]
            if allowed is not None:
                block_scores = block_scores[:, candidates]
            top_scores, places = _top(block_scores, k)
            chunk_scores.append(top_scores)
            chunk_rows.append(first + candidates[places])

        scores, places = _top(np.hstack([scores, np.concatenate(chunk_scores)]), k)
        rows = np.take_along_axis(np.hstack([rows, np.concatenate(chunk_rows)]), places, axis=1)
        first += len(chunk)

    order = np.lexsort((rows, -scores))
    return np.take_along_axis(scores, order, axis=1), np.take_along_axis(rows, order, axis=1)


def _top(scores: Float[np.ndarray, "queries m"], k: int) -> tuple[Scores, Rows]:
    """Returns each query's `k` highest scores and their places, in no order."""
    if k >= scores.shape[1]:
        return scores, np.broadcast_to(np.arange(scores.shape[1]), scores.shape)
    places = np.argpartition(scores, -k, axis=1)[:, -k:].copy()  # a view would keep the whole ranking alive
    return np.take_along_axis(scores, places, axis=1), places
