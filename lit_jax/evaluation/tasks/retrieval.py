"""The retrieval task, on held-out pairs. Unreadable images are neither queries nor candidates."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pyarrow.compute as pc
from jax.sharding import Mesh

from input_pipeline.pairs import ImageSet, Indices, Pairs
from lit_jax.evaluation import alignment, intervals, metrics
from lit_jax.evaluation.hub_reference import HubReference
from lit_jax.evaluation.intervals import Estimate
from lit_jax.evaluation.metrics import EmbeddedPairs, Labels
from lit_jax.evaluation.results import Evaluation, Gallery, Hit, Query, under
from lit_jax.evaluation.tasks.embedder import Embedder

_QUERIES, _HITS = 12, 10  # of the report's gallery


@dataclasses.dataclass(frozen=True)
class Retrieval:
    pairs: Pairs
    split: str
    name: str = ""
    reference: HubReference | None = None  # adds recall with hub correction

    @functools.cached_property
    def wanted(self) -> list[tuple[ImageSet, Indices]]:
        return [(self.pairs.pictures, np.unique(self.pairs.picture))]

    def digest(self) -> str:
        return self.pairs.digest()

    def evaluate(self, embedder: Embedder, full: bool) -> Evaluation:
        pairs, mesh, logits = self.pairs, embedder.model.mesh, embedder.logits
        images, shown = embedder.images(*self.wanted[0])
        texts, rows = embedder.captions(pairs.captions), np.flatnonzero(np.isin(pairs.picture, shown))
        texts = texts if len(rows) == len(texts) else texts[rows]
        group, image = (
            np.unique(pairs.group[shown], return_inverse=True)[1],
            np.searchsorted(shown, pairs.picture[rows]),
        )
        embedded = EmbeddedPairs(images, group, texts, image)

        estimates, ranking = metrics.retrieval(embedded, logits, mesh)
        record: dict[str, Any] = {"kind": "retrieval", "source": pairs.pictures.unreadable.source, "split": self.split}
        record |= _counts(embedded) | {"unreadable": len(self.wanted[0][1]) - len(shown)}
        record["loss"] = "softmax" if logits.bias is None else "sigmoid"
        if reference := self.reference:
            queries = embedder.images(reference.images, reference.chosen)[0], embedder.captions(reference.captions)
            estimates |= metrics.hub_corrected(embedded, *queries, mesh)
            record["hub_reference"] = {
                "source": reference.source,
                "pictures": len(queries[0]),
                "captions": len(queries[1]),
            }
        if languages := self._languages(rows):
            by_language, record["languages"] = _within_languages(embedded, languages, mesh)
            estimates |= by_language
        task = self.name or "retrieval"
        found = Evaluation(under(self.name, estimates), {task: record})
        if full:
            cosine = np.full(len(pairs), np.nan)
            cosine[rows] = metrics.cosines(texts, np.arange(len(texts)), images, image)
            found.galleries[task] = Gallery(pairs.pictures, self._queries(embedded, ranking.rank, rows, shown))
            found.similarities[task] = metrics.histograms(cosine[rows], texts, group[image], images, group)
            found.least_aligned[task] = alignment.least_aligned(pairs, cosine)
            found.ranks[task] = list(zip(rows.tolist(), group[image].tolist(), ranking.rank.tolist(), strict=True))
        return found

    def _languages(self, rows: Indices) -> dict[str, Indices]:
        """Language -> its captions' places in `rows`. Captions without a language are left out."""
        if self.pairs.languages is None:
            return {}
        stated = pc.utf8_lower(pc.utf8_trim_whitespace(self.pairs.languages.take(rows).cast("string").fill_null("")))
        coded = stated.dictionary_encode()
        codes, names = coded.indices.to_numpy(), coded.dictionary.to_pylist()
        return {name: np.flatnonzero(codes == names.index(name)) for name in sorted(names) if name}

    def _queries(self, embedded: EmbeddedPairs, rank: Labels, rows: Indices, shown: Indices) -> list[Query]:
        spaced = np.unique(np.linspace(0, len(rank) - 1, _QUERIES).round().astype(int))
        queries = []
        for text in np.argsort(rank, kind="stable")[spaced]:
            cosine, own = embedded.images @ embedded.texts[text], embedded.image[text]
            right = embedded.group == embedded.group[own]
            hits = [Hit(int(shown[i]), float(cosine[i]), bool(right[i])) for i in np.lexsort((right, -cosine))[:_HITS]]
            queries.append(Query(self.pairs.captions[rows[text]].as_py(), int(shown[own]), int(rank[text]), hits))
        return queries


def _within_languages(
    embedded: EmbeddedPairs, languages: dict[str, Indices], mesh: Mesh
) -> tuple[dict[str, Estimate], dict[str, dict[str, int]]]:
    """Scores each language as a test set of its own. Returns those scores and their means, and each one's size."""
    each: dict[str, Estimate] = {}
    counts, recalls = {}, []
    for language, texts in languages.items():
        images, image = np.unique(embedded.image[texts], return_inverse=True)
        part = EmbeddedPairs(embedded.images[images], embedded.group[images], embedded.texts[texts], image)
        counts[language] = _counts(part)
        if counts[language]["groups"] > 1:  # with nothing to confuse, any model would be perfect
            recalls.append(metrics.retrieval(part, mesh=mesh)[0])
            each |= under(f"language_{language}", recalls[-1])
    names = recalls[0] if recalls else ()
    means = {name: intervals.average([found[name] for found in recalls], independent=False) for name in names}
    return under("languages", means) | each, counts


def _counts(pairs: EmbeddedPairs) -> dict[str, int]:
    return {"pictures": len(pairs.images), "captions": len(pairs.texts), "groups": len(np.unique(pairs.group))}
