"""The task of data.queries: texts with several right images each, which search a gallery."""

import dataclasses
import functools
import hashlib

import numpy as np

from input_pipeline.errors import InputError
from input_pipeline.pairs import ImageSet, Indices, strings
from lit_jax.evaluation import examples, metrics, outcomes
from lit_jax.evaluation.judgments import Judgments
from lit_jax.evaluation.ranking import Relevance
from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.tasks.embedder import Embedder

TASK = "queries"


@dataclasses.dataclass(frozen=True)
class GradedSearch:
    judgments: Judgments
    searched: Indices  # the gallery's images that are not left out

    @property
    def scored(self) -> tuple[ImageSet, Indices]:
        return self.judgments.gallery, self.searched

    @property
    def wanted(self) -> list[tuple[ImageSet, Indices]]:
        return [self.scored]

    def digest(self) -> str:
        """Changes with any query, grade or image's name, but not when the files are copied elsewhere."""
        judgments = self.judgments
        digest = hashlib.blake2b(digest_size=16)
        for numbers in (*self._keys, judgments.query, judgments.image):
            digest.update(numbers.astype("<u8").data)
        digest.update(judgments.grade.astype("<f8").data)
        return digest.hexdigest()

    @functools.cached_property
    def _keys(self) -> tuple[outcomes.Keys, outcomes.Keys]:
        return outcomes.text_keys(strings(self.judgments.texts)), outcomes.image_keys(self.judgments.gallery)

    def without(self, images: Indices) -> "GradedSearch | None":
        """Takes these images out of the gallery. Returns None if no query then has a right image."""
        searched = np.setdiff1d(self.searched, images)
        if len(searched) < 2 or not np.isin(self.judgments.image, searched).any():
            return None
        return GradedSearch(self.judgments, searched)

    def evaluate(self, embedder: Embedder, full: bool) -> Evaluation:
        judgments = self.judgments
        images, readable = embedder.images(*self.scored)
        rows = np.flatnonzero(np.isin(judgments.image, readable))
        if not len(rows):
            raise InputError(f"None of the right images of {judgments.source} can be read.")
        asked, query = np.unique(judgments.query[rows], return_inverse=True)
        image = np.searchsorted(readable, judgments.image[rows])
        relevance = Relevance.of(query, image, (len(asked), len(readable)), judgments.grade[rows])
        text_keys, image_keys = self._keys
        keys = outcomes.Queries(text_keys[asked], np.arange(len(asked)), image_keys[readable])
        search = metrics.Search(embedder.captions(judgments.texts)[asked], images, relevance, keys)

        found, ranking = metrics.graded(search, embedder.model.mesh)
        found.tasks[TASK] = {
            "kind": "queries",
            "source": judgments.source,
            "gallery": judgments.gallery.unreadable.source,
            "grades": judgments.grade_column,
            "queries": len(asked),
            "pictures": len(readable),
            "unreadable": len(self.searched) - len(readable),
            "chance": search.chance(),
        }
        if unanswered := len(judgments.texts) - len(asked):
            found.caveats.append(
                f"{unanswered:,} of the {len(judgments.texts):,} queries of data.queries have no right image among "
                "those searched, and are left out."
            )
        if full:
            texts = judgments.texts.take(asked)
            found.galleries[TASK] = examples.gallery(search, ranking, texts, judgments.gallery, readable)
            positive = metrics.cosines(search.queries, query, images, image)
            found.similarities[TASK] = metrics.histograms(positive, search)
        return found
