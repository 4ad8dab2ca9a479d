"""A source's images as embeddings: from a store if there is one, or else through the tower."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float

from input_pipeline.embeddings import external
from input_pipeline.embeddings.store import Store
from input_pipeline.images import loader
from input_pipeline.pairs import ImageSet, Indices
from lit_jax.model import Embeddings, ImageEncoder, Model

Readable = Bool[np.ndarray, " n"]
Batches = Iterator[tuple[Indices, Float[np.ndarray, "n width"], Readable]]

_BYTES_AT_ONCE = 1 << 26


def run_tower(encoder: ImageEncoder, images: ImageSet, chosen: Indices) -> Batches:
    """Batches of `chosen` with their features. All have one shape, so an image's result depends on no other."""
    size = encoder.batch_size
    batches = loader.load_batches(images, loader.in_batches(chosen, size), encoder.tower.preprocessing)
    for first, (features, faults) in zip(range(0, len(chosen), size), encoder(batches, pad_to=size), strict=True):
        batch = chosen[first : first + size]
        yield batch, features, images.unreadable.note_faults(batch, faults)


def features_of(encoder: ImageEncoder, store: Store | None, images: ImageSet, chosen: Indices) -> Batches:
    """What `run_tower` gives, but read from a store, or from external embeddings, where there are any."""
    store = store if (own := external.store_of(images)) is None else own
    if store is None:
        yield from run_tower(encoder, images, chosen)
        return
    size = max(1, _BYTES_AT_ONCE // store.provenance.row_bytes)
    for batch in (chosen[first : first + size] for first in range(0, len(chosen), size)):
        rows = store.find(images.identities[batch])
        yield batch, store.read(rows), rows >= 0


def embed_images(model: Model, store: Store | None, images: ImageSet, chosen: Indices) -> tuple[Embeddings, Readable]:
    batches = features_of(model.image_encoder, store, images, chosen)
    embeddings, readable = zip(*((model.project("image", x), read) for _, x, read in batches), strict=True)
    return np.concatenate(embeddings), np.concatenate(readable)
