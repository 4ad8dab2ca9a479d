"""The task of --mode=teach: a held-out sentence must lie nearest to the teacher's embedding of its own source."""

import dataclasses
import re

from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.tasks.embedder import Embedder
from lit_jax.evaluation.tasks.retrieval import Retrieval

# Recall from the text side, within one language or averaged over all. The second group is the depth.
_RECALL = re.compile(r"(?:language_)?(.+)/(?:text_to_image|finds_source)_(r1|r10)")


class Translations(Retrieval):
    """Retrieval in which the teacher's embeddings of the source sentences are the gallery."""

    def evaluate(self, embedder: Embedder, full: bool) -> Evaluation:
        return of_retrieval(super().evaluate(embedder, full))


def of_retrieval(found: Evaluation) -> Evaluation:
    """Returns the scores that say how often a sentence finds its source, such as `de/finds_source_r1`.

    The first is `languages/finds_source_r1`, the mean over the languages, which thus chooses the best checkpoint.
    """
    recalls = Evaluation()
    for name in found.estimates:
        if match := _RECALL.fullmatch(name):
            recalls |= found.only(name, called=f"{match[1]}/finds_source_{match[2]}")
    tasks = {}
    for task, record in found.tasks.items():
        tasks[task] = {key: record[key] for key in ("source", "split", "protocol")}
        tasks[task] |= {"kind": "translations", "source_sentences": record["pictures"]}
    return dataclasses.replace(recalls, tasks=tasks, ranks=found.ranks, caveats=found.caveats)
