"""Embeds test data with one model. Each host does a share, and the same weights embed nothing twice."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from input_pipeline.embeddings import external
from input_pipeline.embeddings.store import Store
from input_pipeline.errors import InputError
from input_pipeline.pairs import ImageSet, Indices, strings
from lit_jax.evaluation.images import Readable, features_of
from lit_jax.evaluation.metrics import Features
from lit_jax.evaluation.ranking import Embeddings, Logits
from lit_jax.model import Model
from lit_jax.runtime import hosts, progress

Result = TypeVar("Result")
Arrays = Sequence[np.ndarray]

_TEXTS_AT_ONCE = 8192


class Cache:
    """Results that stay valid while a tower's weights are the very same arrays, as a locked tower's are."""

    def __init__(self) -> None:
        self._weights: list[weakref.ref[Any]] = []
        self._results: dict[Hashable, Any] = {}

    def clear_unless_same(self, weights: Sequence[Any]) -> None:
        if [id(known()) for known in self._weights] != list(map(id, weights)):
            self._weights, self._results = list(map(weakref.ref, weights)), {}

    def get(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]


class Embedder:
    def __init__(self, model: Model, store: Store | None, caches: tuple[Cache, Cache], progress_bars: bool) -> None:
        self.model, self.store, self.progress_bars = model, store, progress_bars
        self.image_cache, self.text_cache = caches
        weights = model.bundle.weights
        for cache, prefix in zip(caches, ("image.", "text"), strict=True):  # image features come before their head
            cache.clear_unless_same([weight for name, weight in weights.items() if name.startswith(prefix)])
        self.logits = Logits(model.scale, float(np.asarray(weights["logit_bias"])) if "logit_bias" in weights else None)

    def features(self, images: ImageSet, chosen: Indices) -> tuple[Features, Readable]:
        """The image tower's pooled features of the readable images among `chosen`, and which those are."""
        pooled = self.model.bundle.spec.image_head.pooled

        def read() -> tuple[Features, Readable]:
            return self._read(images, chosen, lambda features: np.ascontiguousarray(features[:, :pooled]))

        return (
            self.image_cache.get((id(images), chosen.tobytes(), self.model.compute), read)
            if self._live(images)
            else read()
        )

    def images(self, images: ImageSet, chosen: Indices) -> tuple[Embeddings, Indices]:
        """The embeddings of the readable images among `chosen`, and those images' numbers."""
        project = functools.partial(self.model.project, "image")
        if self.model.bundle.spec.image_head.tokens:  # too many to hold, let alone to keep
            embeddings, readable = self._read(images, chosen, project)
            return embeddings, chosen[readable]
        features, readable = self.features(images, chosen)
        return project(features), chosen[readable]

    def captions(self, captions: pa.Array) -> Embeddings:
        coded = captions.dictionary_encode()  # so that equal captions tie, whichever batch or host they would fall to

        def encode(batch: Indices) -> Embeddings:
            return self.model.encode_texts(strings(coded.dictionary.take(batch)))

        distinct = self._texts(id(captions), len(coded.dictionary), "captions", _TEXTS_AT_ONCE, encode)
        return distinct[coded.indices.to_numpy()]

    def classes(self, names: Sequence[str], templates: Sequence[str]) -> Embeddings:
        def encode(batch: Indices) -> Embeddings:
            return self.model.encode_classes([names[index] for index in batch], templates)

        at_once = -(-_TEXTS_AT_ONCE // len(templates))
        return self._texts((tuple(names), tuple(templates)), len(names), "classes", at_once, encode)

    def _texts(self, key: Hashable, count: int, unit: str, at_once: int, encode: Callable[..., Any]) -> Embeddings:
        def batches(mine: Indices) -> Iterable[Arrays]:
            return ([encode(mine[first : first + at_once])] for first in range(0, len(mine), at_once))

        empty = [np.zeros((0, self.model.bundle.spec.text_head.outputs), np.float32)]
        key = (key, self.model.compute)
        return self.text_cache.get(key, lambda: self._share(count, unit, at_once, batches, empty)[0])

    def _live(self, images: ImageSet) -> bool:
        return self.store is None and external.store_of(images) is None

    def _read(self, images: ImageSet, chosen: Indices, keep: Callable[[Features], Any]) -> tuple[Any, Readable]:
        """What `keep` makes of the readable images' features, batch by batch, and which images those are."""
        encoder, width = self.model.image_encoder, self.model.bundle.spec.image_head.inputs

        def batches(mine: Indices) -> Iterable[Arrays]:
            for _, features, readable in features_of(encoder, self.store, images, chosen[mine]):
                if features.shape[1] != width:
                    source = images.unreadable.source
                    raise InputError(f"{source} has {features.shape[1]} columns; the model takes {width}.")
                yield keep(features), readable

        if self._live(images):
            empty = [keep(np.zeros((0, width), np.float32)), np.zeros(0, bool)]
            kept, readable = self._share(len(chosen), "pictures", encoder.batch_size, batches, empty)
            for image in chosen[~readable].tolist():  # so that every host counts those that another found
                images.unreadable.add(image, f"{images.name(image)}: unreadable")
        else:
            kept, readable = map(np.concatenate, zip(*batches(np.arange(len(chosen))), strict=True))
        if not readable.any():
            raise InputError(f"None of the images to evaluate in {images.unreadable.source} can be read.")
        return kept[readable], readable

    def _share(self, count: int, unit: str, at_once: int, batches: Callable[..., Any], empty: Arrays) -> Arrays:
        """Runs `batches` on this host's share of `count` rows, and joins all hosts' arrays. `empty` has their types."""

        def work(mine: Indices) -> list[np.ndarray]:
            parts, shown = [empty], self.progress_bars and len(mine) > at_once
            with progress.bar("Embedding", len(mine), unit) if shown else tqdm(disable=True) as bar:
                for part in batches(mine) if len(mine) else ():
                    parts.append(part)
                    bar.update(len(part[0]))
            return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

        return hosts.shared(count, work)
