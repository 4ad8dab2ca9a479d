"""Embeddings by fingerprint, so that rows with one image or text are embedded once, and never again by an update."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.io import columns
from input_pipeline.pairs import Indices
from lit_jax.search import hubs
from lit_jax.search.layout import Embeddings, Side


class Embedded(NamedTuple):
    fingerprints: pa.Array
    embeddings: Embeddings
    hub_bias: hubs.Bias | None = None


def find(fingerprints: pa.Array, among: pa.Array) -> Indices:
    """Returns each fingerprint's place among some others, or -1."""
    return pc.index_in(fingerprints, among).fill_null(-1).to_numpy()


class Collector:
    """Gathers embeddings in a temporary file. Given reference queries, it computes the hub biases that they lack."""

    def __init__(self, side: Side, hub_queries: Embeddings | None) -> None:
        self._side = side
        self._hub_queries = hub_queries
        self._fingerprints: list[pa.Array] = []
        self._embeddings = columns.Numbers(np.float32)
        self._hub_bias = columns.Numbers(np.float32)

    @property
    def fingerprints(self) -> pa.Array:
        return columns.gather(self._fingerprints)

    def add(self, batch: Embedded) -> None:
        if not len(batch.embeddings):
            return
        self._fingerprints.append(batch.fingerprints.fill_null(""))
        self._embeddings.add(batch.embeddings)
        if self._hub_queries is None:
            return
        if batch.hub_bias is None:
            self._hub_bias.add(hubs.bias(batch.embeddings, self._hub_queries, self._side))
        else:
            self._hub_bias.add(batch.hub_bias)

    def finish(self) -> Embedded:
        fingerprints = self.fingerprints
        embeddings = self._embeddings.finish().reshape(len(fingerprints), -1)
        if self._hub_queries is None:
            return Embedded(fingerprints, embeddings)
        return Embedded(fingerprints, embeddings, self._hub_bias.finish())
