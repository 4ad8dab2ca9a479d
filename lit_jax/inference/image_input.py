"""What a model takes for an image: pixels, or an embedding that was computed elsewhere."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from jaxtyping import Array, Float

from input_pipeline.errors import InputError
from input_pipeline.images import loader
from lit_jax.inference import arguments
from lit_jax.inference.encoders import Embeddings, Features, ImageEncoder, unit
from lit_jax.models import two_tower


class ImageInput(Protocol):
    """The way from what a user gives for images to the features that the image head reads."""

    takes: str  # what the user must give, in a message's words

    def preprocess(self, images: Any) -> np.ndarray:
        """Returns the images as one array for `features`."""

    def features(self, weights: two_tower.Weights, inputs: Array) -> Float[Array, "n width"]:
        """Computes the features as a pure function, for `jit` and `grad`."""

    def feature_batches(self, images: Any) -> Iterator[Features]:
        """Yields the features of any number of images, a batch at a time."""

    def checked(self, embeddings: Embeddings) -> Embeddings:
        """Returns the head's embeddings of those features, or raises `NotFinite`."""


def for_encoder(encoder: ImageEncoder) -> ImageInput:
    if isinstance(encoder.tower.spec, two_tower.ExternalSpec):
        return GivenEmbeddings(encoder.tower.spec.width)
    return Pixels(encoder)


class Pixels:
    """Images that are decoded, resized and run through the tower."""

    takes = "images"

    def __init__(self, encoder: ImageEncoder) -> None:
        self._encoder = encoder
        self._preprocessing = encoder.tower.preprocessing

    def preprocess(self, images: Any) -> np.ndarray:
        size = self._preprocessing.size
        batches = [pixels for pixels, _ in self._load(images)]
        return np.concatenate([np.zeros((0, size, size, 3), np.uint8), *batches])

    def features(self, weights: two_tower.Weights, inputs: Array) -> Float[Array, "n width"]:
        size = self._preprocessing.size
        if inputs.shape[1:] != (size, size, 3):
            raise InputError(f"Pixels must be [n, {size}, {size}, 3], not {list(inputs.shape)}. Use preprocess.")
        return two_tower.image_features(self._encoder.tower.spec, weights, inputs, self._encoder.compute)

    def feature_batches(self, images: Any) -> Iterator[Features]:
        for features, _ in self._encoder(self._load(images)):
            yield features

    def checked(self, embeddings: Embeddings) -> Embeddings:
        return unit(embeddings)  # zeros from a tower are an overflow

    def _load(self, images: Any) -> Iterator[loader.Loaded]:
        for batch in loader.load_images(arguments.listed(images), self._preprocessing, self._encoder.batch_size):
            for fault in batch.faults:
                if fault:
                    raise InputError(f"{fault}.")
            yield batch


class GivenEmbeddings:
    """Embeddings that the user computed, for a model that has no image tower. They are the features."""

    def __init__(self, width: int) -> None:
        self._width = width
        self.takes = f"embeddings of width {width}"

    def preprocess(self, images: Any) -> np.ndarray:
        return arguments.external_features(images, self._width)

    def features(self, weights: two_tower.Weights, inputs: Array) -> Float[Array, "n width"]:
        return inputs

    def feature_batches(self, images: Any) -> Iterator[Features]:
        yield self.preprocess(images)

    def checked(self, embeddings: Embeddings) -> Embeddings:
        return embeddings  # a row of zeros is the user's choice
