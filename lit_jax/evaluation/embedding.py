"""A source's images and captions as a model's embeddings: their features, through its heads."""

import numpy as np
import pyarrow as pa
from jaxtyping import Bool

from input_pipeline.embeddings.captions import Captions
from input_pipeline.embeddings.filling import Batches
from input_pipeline.errors import InputError
from input_pipeline.pairs import ImageSet, Indices
from lit_jax.features import Features, for_source
from lit_jax.inference import encoders
from lit_jax.model import Embeddings, Model

Readable = Bool[np.ndarray, " n"]


def image_features(model: Model, features: Features, images: ImageSet, chosen: Indices) -> Batches:
    """Yields the features of the chosen images, a batch at a time."""
    width = model.bundle.spec.image_head.inputs
    for batch, values, readable in for_source(images, features).read(model.image_encoder, images, chosen):
        if values.shape[1] != width:
            raise InputError(f"{images.unreadable.source} has {values.shape[1]} columns; the model takes {width}.")
        yield batch, values, readable


def embed_images(model: Model, features: Features, images: ImageSet, chosen: Indices) -> tuple[Embeddings, Readable]:
    """Returns the embeddings of the chosen images, and which of them could be read."""
    embeddings, readable = [], []
    for _, values, read in image_features(model, features, images, chosen):
        embeddings.append(model.project("image", values))  # at once, since features that hold every token are large
        readable.append(read)
    return np.concatenate(embeddings), np.concatenate(readable)


def text_features(model: Model, features: Features, captions: pa.Array) -> Batches:
    """Yields the features of the captions, a batch at a time."""
    return features.read(model.text_encoder, Captions("the captions", captions), np.arange(len(captions)))


def embed_captions(model: Model, features: Features, captions: pa.Array) -> Embeddings:
    embeddings = [model.project("text", values) for _, values, _ in text_features(model, features, captions)]
    return encoders.unit(np.concatenate(embeddings))
