"""A source's images as embeddings: from a store if there is one, or else through the tower."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float

from input_pipeline import loader
from input_pipeline.dataset import ImageSet, Indices
from input_pipeline.embeddings import external
from input_pipeline.embeddings.store import Store
from lit_jax.inference import Embeddings, ImageEncoder, Model

Readable = Bool[np.ndarray, " n"]


def run_tower(
    encoder: ImageEncoder, images: ImageSet, chosen: Indices
) -> Iterator[tuple[Indices, Float[np.ndarray, "n width"], Readable]]:
    """Batches of `chosen` with their features. All have one shape, so an image's result depends on no other."""
    size = encoder.batch_size
    batches = loader.load_batches(images, loader.in_batches(chosen, size), encoder.tower.preprocessing)
    for first, (features, faults) in zip(range(0, len(chosen), size), encoder(batches, pad_to=size), strict=True):
        batch = chosen[first : first + size]
        yield batch, features, images.unreadable.sift(batch, faults)


def embed_images(model: Model, store: Store | None, images: ImageSet, chosen: Indices) -> tuple[Embeddings, Readable]:
    store = store if (own := external.store_of(images)) is None else own
    if store is not None:
        rows = store.find(images.identities[chosen])
        return model.project("image", store.read(rows)), rows >= 0
    _, features, readable = map(np.concatenate, zip(*run_tower(model.image_encoder, images, chosen), strict=True))
    return model.project("image", features), readable
