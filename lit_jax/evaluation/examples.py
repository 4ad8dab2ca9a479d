"""Examples of what a model finds and what it confuses, for the report."""

import numpy as np
import pyarrow as pa

from input_pipeline.pairs import ImageSet, Indices
from lit_jax.evaluation.benchmarks.labelled import Labelled
from lit_jax.evaluation.metrics import Search
from lit_jax.evaluation.ranking import Ranking
from lit_jax.evaluation.results import Confusion, Confusions, Gallery, Hit, Query

_QUERIES, _HITS = 12, 10
_CONFUSIONS, _MISTAKES = 20, 4


def gallery(search: Search, ranking: Ranking, texts: pa.Array, images: ImageSet, searched: Indices) -> Gallery:
    """The first hits of a few queries. `texts` are the queries, and `searched` the gallery's numbers in `images`."""
    ranks = ranking.whole_rank()
    spaced = np.unique(np.linspace(0, len(ranks) - 1, _QUERIES).round().astype(int))
    queries = []
    for query in np.argsort(ranks, kind="stable")[spaced]:
        cosine = search.gallery @ search.queries[query]
        is_right = search.relevance.rows(np.array([query])).toarray()[0] > 0
        order = np.lexsort((is_right, -cosine))
        hits = [Hit(int(searched[item]), float(cosine[item]), bool(is_right[item])) for item in order[:_HITS]]
        best_right = order[is_right[order]][0]
        queries.append(Query(texts[query].as_py(), int(searched[best_right]), int(ranks[query]), hits))
    return Gallery(images, queries)


def confusions(test: Labelled, ranking: Ranking) -> Confusions:
    """The classes that are most often taken for another. `ranking` has a query for each image of `test`."""
    images, first_answer, answers = np.unique(test.image, return_index=True, return_counts=True)
    label = test.label[first_answer]
    mistaken = (ranking.recall(1) < 1) & (answers == 1)  # with several right classes, "the true class" has no meaning
    pairs, counts = np.unique(np.stack([label, ranking.rival])[:, mistaken], axis=1, return_counts=True)
    found = []
    for place in np.argsort(-counts, kind="stable")[:_CONFUSIONS]:
        true, predicted = pairs[:, place]
        mistakes = images[mistaken & (label == true) & (ranking.rival == predicted)]
        of_the_class = int(np.sum(test.label == true))
        shown = mistakes[:_MISTAKES].tolist()
        found.append(Confusion(test.names[true], test.names[predicted], len(mistakes), of_the_class, shown))
    return Confusions(test.images, found)
