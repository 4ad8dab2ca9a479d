"""A model that reads a locked text tower's outputs from a store, where it has them."""

from collections.abc import Sequence

import numpy as np
from jax.sharding import Mesh

from input_pipeline.embeddings import captions
from input_pipeline.embeddings.store import Store
from lit_jax.formats import Bundle
from lit_jax.inference.encoders import Features
from lit_jax.model import Model
from lit_jax.models.layers import Compute


class StoredModel(Model):
    def __init__(self, bundle: Bundle, compute: Compute, mesh: Mesh, caption_store: Store | None) -> None:
        super().__init__(bundle, compute, mesh)
        self.caption_store = caption_store

    def run_text_tower(self, texts: Sequence[str]) -> Features:
        if self.caption_store is None:
            return super().run_text_tower(texts)
        rows = self.caption_store.find(captions.identities(texts))
        features = self.caption_store.read(rows)
        if len(missing := np.flatnonzero(rows < 0)):
            features = features.astype(np.float32)
            features[missing] = super().run_text_tower([texts[row] for row in missing.tolist()])
        return features
