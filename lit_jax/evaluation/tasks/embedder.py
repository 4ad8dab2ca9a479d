"""Embeds test data with one model. The hosts divide the work, and the same weights embed nothing twice."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from input_pipeline.errors import InputError
from input_pipeline.pairs import ImageSet, Indices
from lit_jax.evaluation import embedding
from lit_jax.evaluation.embedding import Readable
from lit_jax.evaluation.ranking import Embeddings, Logits
from lit_jax.features import Sides, for_source
from lit_jax.inference.encoders import Features
from lit_jax.model import Model
from lit_jax.runtime import hosts, progress

Result = TypeVar("Result")
Arrays = Sequence[np.ndarray]

TEXTS_AT_ONCE = 8192


class Cache:
    """Results that stay valid while a tower's weights are the very same arrays, as a locked tower's are."""

    def __init__(self) -> None:
        self._weights: list[weakref.ref[Any]] = []
        self._results: dict[Hashable, Any] = {}

    def clear_unless_same(self, weights: Sequence[Any]) -> None:
        known = [id(reference()) for reference in self._weights]
        if known != [id(weight) for weight in weights]:
            self._weights = [weakref.ref(weight) for weight in weights]
            self._results = {}

    def get(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]


class Embedder:
    """One model's embeddings of the tasks' images, captions and classes. All hosts must make the same calls."""

    def __init__(self, model: Model, sides: Sides | None, caches: tuple[Cache, Cache], progress_bars: bool) -> None:
        """`sides` say where the towers' features come from. Without them, both towers run."""
        self.model = model
        self.sides = sides or Sides()
        self.progress_bars = progress_bars
        self.image_cache, self.text_cache = caches
        weights = model.bundle.weights
        # Images are cached as features, before their head. Texts are cached as embeddings, after theirs.
        self.image_cache.clear_unless_same([x for name, x in weights.items() if name.startswith("image.")])
        self.text_cache.clear_unless_same([x for name, x in weights.items() if name.startswith("text")])
        bias = None
        if "logit_bias" in weights:
            bias = float(np.asarray(weights["logit_bias"]))
        self.logits = Logits(model.scale, bias)

    def features(self, images: ImageSet, chosen: Indices) -> tuple[Features, Readable]:
        """Returns the image tower's pooled features of the readable images among `chosen`, and which those are."""
        pooled = self.model.bundle.spec.image_head.pooled

        def read() -> tuple[Features, Readable]:
            return self._read(images, chosen, lambda features: np.ascontiguousarray(features[:, :pooled]))

        if not self._runs_tower(images):
            return read()
        return self.image_cache.get((id(images), chosen.tobytes(), self.model.compute), read)

    def images(self, images: ImageSet, chosen: Indices) -> tuple[Embeddings, Indices]:
        """Returns the embeddings of the readable images among `chosen`, and those images' numbers."""
        project = functools.partial(self.model.project, "image")
        if self.model.bundle.spec.image_head.tokens:  # too many to hold, let alone to cache
            embeddings, readable = self._read(images, chosen, project)
            return embeddings, chosen[readable]
        features, readable = self.features(images, chosen)
        return project(features), chosen[readable]

    def captions(self, captions: pa.Array) -> Embeddings:
        coded = captions.dictionary_encode()  # so that equal captions tie, whichever batch or host they would fall to

        def encode(batch: Indices) -> Embeddings:
            return embedding.embed_captions(self.model, self.sides.text, coded.dictionary.take(batch))

        distinct = self._texts(id(captions), len(coded.dictionary), "captions", TEXTS_AT_ONCE, encode)
        return distinct[coded.indices.to_numpy()]

    def classes(self, names: Sequence[str], templates: Sequence[str]) -> Embeddings:
        def encode(batch: Indices) -> Embeddings:
            return self.model.encode_classes([names[index] for index in batch], templates)

        at_once = max(1, TEXTS_AT_ONCE // len(templates))
        return self._texts((tuple(names), tuple(templates)), len(names), "classes", at_once, encode)

    def _texts(
        self, key: Hashable, count: int, unit: str, at_once: int, encode: Callable[[Indices], Embeddings]
    ) -> Embeddings:
        def batches(mine: Indices) -> Iterator[Arrays]:
            for first in range(0, len(mine), at_once):
                yield [encode(mine[first : first + at_once])]

        def compute() -> Embeddings:
            empty = np.zeros((0, self.model.bundle.spec.text_head.outputs), np.float32)
            (embeddings,) = self._on_all_hosts(count, unit, at_once, batches, [empty])
            return embeddings

        return self.text_cache.get((key, self.model.compute), compute)

    def _runs_tower(self, images: ImageSet) -> bool:
        return for_source(images, self.sides.image).runs_tower

    def _read(self, images: ImageSet, chosen: Indices, reduce: Callable[[Features], Any]) -> tuple[Any, Readable]:
        """Returns what `reduce` makes of the readable images' features, batch by batch, and which images those are."""

        def batches(mine: Indices) -> Iterator[Arrays]:
            for _, features, readable in embedding.image_features(self.model, self.sides.image, images, chosen[mine]):
                yield reduce(features), readable

        if self._runs_tower(images):
            no_features = np.zeros((0, self.model.bundle.spec.image_head.inputs), np.float32)
            empty = [reduce(no_features), np.zeros(0, bool)]
            at_once = self.model.image_encoder.batch_size
            reduced, readable = self._on_all_hosts(len(chosen), "images", at_once, batches, empty)
            for image in chosen[~readable].tolist():  # so that every host counts those that another found
                images.unreadable.add(image, f"{images.name(image)}: unreadable")
        else:  # each host reads them all, which is quicker than an exchange
            reduced, readable = map(np.concatenate, zip(*batches(np.arange(len(chosen))), strict=True))
        if not readable.any():
            raise InputError(f"None of the images to evaluate in {images.unreadable.source} can be read.")
        return reduced[readable], readable

    def _on_all_hosts(
        self, count: int, unit: str, at_once: int, batches: Callable[[Indices], Iterable[Arrays]], empty: Arrays
    ) -> Arrays:
        """Runs `batches` on this host's part of `count` rows, and joins all hosts' arrays. `empty` has their types."""

        def work(mine: Indices) -> list[np.ndarray]:
            if not len(mine):
                return list(empty)
            parts = []
            hidden = not self.progress_bars or len(mine) <= at_once
            with progress.bar("Embedding", len(mine), unit, hidden=hidden) as bar:
                for part in batches(mine):
                    parts.append(part)
                    bar.update(len(part[0]))
            return [np.concatenate(arrays) for arrays in zip(empty, *parts, strict=True)]

        return hosts.shared(count, work)
