"""One model's view of the test data. Each host embeds a share, and nothing is embedded twice by the same weights."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from jaxtyping import Float
from tqdm.auto import tqdm

from input_pipeline.dataset import ImageSet, strings
from input_pipeline.embeddings import external
from input_pipeline.embeddings.store import Store
from input_pipeline.errors import InputError
from lit_jax.evaluation.images import Indices, Readable, run_tower
from lit_jax.evaluation.metrics import Logits
from lit_jax.inference import Embeddings, Model
from lit_jax.models.two_tower import Weights
from lit_jax.runtime import hosts, progress

Result = TypeVar("Result")
Features = Float[np.ndarray, "n width"]

_TEXTS_AT_ONCE = 8192


class Memory:
    """Results that hold while a tower's weights are the very same arrays, as a locked tower's are all run long."""

    def __init__(self) -> None:
        self._weights: list[weakref.ref[Any]] = []
        self._results: dict[Hashable, Any] = {}

    def follow(self, weights: Weights) -> None:
        if [id(known()) for known in self._weights] != [id(weight) for weight in weights.values()]:
            self._weights, self._results = [weakref.ref(weight) for weight in weights.values()], {}

    def recall(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]


class Embedder:
    def __init__(
        self, model: Model, store: Store | None, of_images: Memory, of_texts: Memory, loud: bool = False
    ) -> None:
        self.model, self.store, self.of_images, self.of_texts = model, store, of_images, of_texts
        self.loud, weights = loud, model.bundle.weights
        of_images.follow({name: weight for name, weight in weights.items() if name.startswith("image.")})
        of_texts.follow({name: weight for name, weight in weights.items() if name.startswith("text")})

    @property
    def logits(self) -> Logits:
        bias = self.model.bundle.weights.get("logit_bias")
        return Logits(self.model.scale, None if bias is None else float(np.asarray(bias)))

    def features(self, images: ImageSet, chosen: Indices) -> tuple[Features, Readable]:
        """The image tower's output before any head, for those of `chosen` that are readable."""
        store = self.store if (own := external.store_of(images)) is None else own
        if store is None:
            key = (id(images), chosen.tobytes(), self.model.compute)
            features, readable = self.of_images.recall(key, lambda: self._run_tower(images, chosen))
        else:
            rows = store.find(images.identities[chosen])
            features, readable = store.read(rows[rows >= 0]), rows >= 0
        if features.shape[1] != (width := self.model.bundle.spec.image_head.inputs):
            raise InputError(f"{images.unreadable.source} has {features.shape[1]} columns; the model takes {width}.")
        if not readable.any():
            raise InputError(f"None of the pictures to evaluate in {images.unreadable.source} can be read.")
        return _finite(features), readable

    def images(self, images: ImageSet, chosen: Indices) -> tuple[Embeddings, Readable]:
        features, readable = self.features(images, chosen)
        return _finite(self.model.project("image", features)), readable

    def captions(self, captions: pa.Array) -> Embeddings:
        def encode(mine: Indices) -> Embeddings:
            return self.model.encode_texts(strings(captions.take(mine)))

        key = (id(captions), self.model.compute)
        return self.of_texts.recall(key, lambda: self._encode(len(captions), "captions", _TEXTS_AT_ONCE, encode))

    def classes(self, names: Sequence[str], templates: Sequence[str]) -> Embeddings:
        def encode(mine: Indices) -> Embeddings:
            return self.model.encode_classes([names[index] for index in mine], templates)

        key, at_once = (tuple(names), tuple(templates), self.model.compute), -(-_TEXTS_AT_ONCE // len(templates))
        return self.of_texts.recall(key, lambda: self._encode(len(names), "classes", at_once, encode))

    def _encode(self, count: int, unit: str, at_once: int, encode: Callable[[Indices], Embeddings]) -> Embeddings:
        def work(mine: Indices) -> list[np.ndarray]:
            embeddings = np.empty((len(mine), self.model.bundle.spec.text_head.outputs), np.float32)
            with self._bar(len(mine), unit, at_once) as bar:
                for first in range(0, len(mine), at_once):
                    embeddings[first : first + at_once] = encode(batch := mine[first : first + at_once])
                    bar.update(len(batch))
            return [embeddings]

        return _finite(hosts.shared(count, work)[0])

    def _run_tower(self, images: ImageSet, chosen: Indices) -> tuple[Features, Readable]:
        def work(mine: Indices) -> list[np.ndarray]:
            features = np.empty((len(mine), self.model.bundle.spec.image.width), np.float32)
            readable, done, encoder = np.zeros(len(mine), bool), 0, self.model.image_encoder
            with self._bar(len(mine), "pictures", encoder.batch_size) as bar:
                for batch, *found in run_tower(encoder, images, chosen[mine]) if len(mine) else ():
                    features[done : done + len(batch)], readable[done : done + len(batch)] = found
                    done += len(batch)
                    bar.update(len(batch))
            return [features, readable]

        features, readable = hosts.shared(len(chosen), work)
        for image in chosen[~readable].tolist():  # so that every host counts those that another found
            images.unreadable.add(image, f"{images.name(image)}: unreadable")
        return features[readable], readable

    def _bar(self, total: int, unit: str, at_once: int) -> tqdm:
        return progress.bar("Embedding", total, unit) if self.loud and total > at_once else tqdm(disable=True)


def _finite(embeddings: Embeddings) -> Embeddings:
    if not np.isfinite(embeddings).all():
        raise InputError("The model's embeddings are not finite: its weights are damaged, or its rates too high.")
    return embeddings
