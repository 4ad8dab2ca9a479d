"""Retrieval both ways, and the loss, on held-out pairs. Unreadable images are neither queries nor candidates."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from jax.sharding import Mesh
from jaxtyping import Float

from input_pipeline.dataset import ImageSet, Pairs
from lit_jax.evaluation import alignment, intervals, metrics
from lit_jax.evaluation.embedder import Embedder
from lit_jax.evaluation.images import Indices
from lit_jax.evaluation.intervals import Estimate
from lit_jax.evaluation.metrics import Embeddings, Labels, Logits, Ranking
from lit_jax.evaluation.results import Evaluation, Gallery, Hit, Query, under

_QUERIES, _HITS = 12, 10  # of the report's gallery


@dataclasses.dataclass(frozen=True)
class Embedded:
    """Each image once, and any number of captions for each. Any item of a query's group is a hit."""

    images: Embeddings
    group: Labels  # of each image
    texts: Embeddings
    image: Labels  # of each text

    def rankings(self, logits: Logits | None = None, mesh: Mesh | None = None) -> tuple[Ranking, Ranking]:
        """Text to image, and image to text."""
        images, texts = (self.images, self.group), (self.texts, self.group[self.image])
        return metrics.rank(*texts, *images, logits, mesh), metrics.rank(*images, *texts, logits, mesh)

    def recalls(self, of_texts: Ranking, of_images: Ranking) -> dict[str, Estimate]:
        found: dict[str, Estimate] = {}
        for way, rank, groups in (
            ("text_to_image", of_texts.rank, self.group[self.image]),
            ("image_to_text", of_images.rank, self.group),
        ):
            found |= {f"{way}_r{k}": intervals.share(rank <= k, groups) for k in (1, 5, 10)}
            found[f"{way}_mean_rank"] = intervals.mean(rank, groups, least=1)
            found[f"{way}_median_rank"] = intervals.median(rank, groups)
        return found

    def loss(self, of_texts: Ranking, of_images: Ranking, logits: Logits) -> Estimate:
        """Each pair against all other groups, so that it depends on no batch size."""
        own = logits.scale * self.positive.astype(np.float64)
        if logits.bias is None:
            rivals = np.stack([of_texts.negatives, of_images.negatives[self.image]])
            losses = np.logaddexp(0, rivals - own).mean(axis=0)
        else:
            losses = np.logaddexp(0, -own - logits.bias) + of_texts.negatives
        return intervals.mean(losses, self.group[self.image], least=0)

    @functools.cached_property
    def positive(self) -> Float[np.ndarray, " texts"]:
        return metrics.cosines(self.texts, np.arange(len(self.texts)), self.images, self.image)

    def only(self, texts: Indices) -> "Embedded":
        """These captions, and the images that they describe."""
        images, image = np.unique(self.image[texts], return_inverse=True)
        return Embedded(self.images[images], self.group[images], self.texts[texts], image)

    def counts(self) -> dict[str, int]:
        return {"pictures": len(self.images), "captions": len(self.texts), "groups": len(np.unique(self.group))}


@dataclasses.dataclass(frozen=True)
class Retrieval:
    pairs: Pairs
    split: str
    name: str = ""

    @property
    def wanted(self) -> list[tuple[ImageSet, Indices]]:
        return [(self.pairs.images, np.unique(self.pairs.image))]

    def digest(self) -> str:
        return self.pairs.digest()

    def evaluate(self, embedder: Embedder, full: bool) -> Evaluation:
        pairs, [(pictures, chosen)], mesh, logits = self.pairs, self.wanted, embedder.model.mesh, embedder.logits
        images, readable = embedder.images(pictures, chosen)
        shown, texts = chosen[readable], embedder.captions(pairs.captions)
        rows = np.flatnonzero(np.isin(pairs.image, shown))
        group = np.unique(pairs.group[shown], return_inverse=True)[1]
        texts = texts if len(rows) == len(texts) else texts[rows]
        embedded = Embedded(images, group, texts, np.searchsorted(shown, pairs.image[rows]))

        rankings = embedded.rankings(logits, mesh)
        estimates = embedded.recalls(*rankings) | {"validation_loss": embedded.loss(*rankings, logits)}
        record: dict[str, Any] = {"kind": "retrieval", "source": pictures.unreadable.source, "split": self.split}
        record |= embedded.counts() | {"unreadable": len(chosen) - len(shown)}
        record["loss"] = "softmax" if logits.bias is None else "sigmoid"
        if languages := self._languages(rows):
            by_language, record["languages"] = _within_languages(embedded, languages, mesh)
            estimates |= by_language
        task = self.name or "retrieval"
        found = Evaluation(under(self.name, estimates), {task: record})
        if full:
            found.galleries[task] = Gallery(pictures, self._queries(embedded, rankings[0].rank, rows, shown))
            positive, cosine = embedded.positive, np.full(len(pairs), np.nan)
            found.similarities[task] = metrics.histograms(positive, texts, group[embedded.image], images, group)
            cosine[rows] = positive
            found.least_aligned[task] = alignment.least_aligned(pairs, cosine)
        return found

    def search(self, embedder: Embedder, queries: Sequence[str], hits: int) -> dict[str, list[str]]:
        [(pictures, chosen)] = self.wanted
        images, readable = embedder.images(pictures, chosen)
        best = chosen[readable][np.argsort(-embedder.model.encode_texts(queries) @ images.T)[:, :hits]]
        return {query: [pictures.name(index) for index in row] for query, row in zip(queries, best, strict=True)}

    def _languages(self, rows: Indices) -> dict[str, Indices]:
        """Each language's places in `rows`. Captions that state none are in none."""
        if self.pairs.languages is None:
            return {}
        stated = pc.utf8_lower(pc.utf8_trim_whitespace(self.pairs.languages.take(rows).cast("string").fill_null("")))
        coded = stated.dictionary_encode()
        codes, names = coded.indices.to_numpy(), coded.dictionary.to_pylist()
        return {name: np.flatnonzero(codes == names.index(name)) for name in sorted(names) if name}

    def _queries(self, embedded: Embedded, rank: Labels, rows: Indices, shown: Indices) -> list[Query]:
        spaced = np.unique(np.linspace(0, len(rank) - 1, _QUERIES).round().astype(int))
        queries = []
        for text in np.argsort(rank, kind="stable")[spaced]:
            cosine, own = embedded.images @ embedded.texts[text], embedded.image[text]
            right = embedded.group == embedded.group[own]
            hits = [Hit(int(shown[i]), float(cosine[i]), bool(right[i])) for i in np.lexsort((right, -cosine))[:_HITS]]
            queries.append(Query(self.pairs.captions[rows[text]].as_py(), int(shown[own]), int(rank[text]), hits))
        return queries


def _within_languages(
    embedded: Embedded, languages: dict[str, Indices], mesh: Mesh
) -> tuple[dict[str, Estimate], dict[str, dict[str, int]]]:
    """Each language as a test set of its own, and their plain mean."""
    each: dict[str, Estimate] = {}
    counts, recalls = {}, []
    for language, texts in languages.items():
        part = embedded.only(texts)
        counts[language] = part.counts()
        if counts[language]["groups"] > 1:  # with nothing to confuse, any model would be perfect
            recalls.append(part.recalls(*part.rankings(mesh=mesh)))
            each |= under(f"language_{language}", recalls[-1])
    names = recalls[0] if recalls else ()
    means = {name: intervals.average([found[name] for found in recalls], independent=False) for name in names}
    return under("languages", means) | each, counts
