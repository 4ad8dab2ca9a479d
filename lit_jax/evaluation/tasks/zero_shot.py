"""The zero-shot classification task, with an ensemble of prompts."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from input_pipeline.pairs import ImageSet, Indices
from input_pipeline.text.tokenizer import Tokenizer
from lit_jax.evaluation import metrics
from lit_jax.evaluation.benchmarks import prompts
from lit_jax.evaluation.benchmarks.labelled import Labelled
from lit_jax.evaluation.metrics import Ranking
from lit_jax.evaluation.results import Confusion, Confusions, Evaluation, under
from lit_jax.evaluation.tasks.embedder import Embedder

log = logging.getLogger(__name__)

_CONFUSIONS, _EXAMPLES = 20, 4


@dataclasses.dataclass(frozen=True)
class ZeroShot:
    test: Labelled
    templates: Sequence[str]
    templates_from: str
    names_from: str
    name: str = ""

    @property
    def class_names(self) -> list[str]:
        return self.test.words or self.test.names

    @property
    def wanted(self) -> list[tuple[ImageSet, Indices]]:
        return [self.test.wanted]

    def digest(self) -> str:
        return self.test.digest()

    def evaluate(self, embedder: Embedder, full: bool) -> Evaluation:
        images, shown = embedder.images(*self.test.wanted)
        test = self.test.where(np.isin(self.test.image, shown))
        image, classes = np.searchsorted(shown, test.image), embedder.classes(self.class_names, self.templates)
        estimates, ranking = metrics.zero_shot(
            images, image, test.label, classes, self.class_names, embedder.model.mesh
        )

        task = self.name or "zero_shot"
        used: dict[str, Any] = {"templates_from": self.templates_from, "templates": list(self.templates)}
        used |= {"class_names_from": self.names_from, "class_names": self.class_names}
        record = {"kind": "zero_shot"} | test.record(len(shown), len(self.test.wanted[1])) | used
        found = Evaluation(under(self.name, estimates), {task: record})
        if full:
            self._warn_of_same_tokens(embedder.model.bundle.tokenizer)
            alone = np.bincount(image)[image] == 1  # with several right classes, "the true class" has no meaning
            found.confusions[task] = Confusions(test.images, _confusions(test, ranking, alone & (ranking.rank > 1)))
            positive = metrics.cosines(images, image, classes, test.label)
            first = test.label[np.unique(image, return_index=True)[1]]
            found.similarities[task] = metrics.histograms(positive, images, first, classes, np.arange(len(classes)))
        return found

    def _warn_of_same_tokens(self, tokenizer: Tokenizer) -> None:
        """Such classes tie, and so are never right. Names that are spelled alike had their warning when read."""
        names = list({prompts.plain(name): name for name in self.class_names}.values())
        template = min(self.templates, key=lambda template: template.index("{}"))
        ids = tokenizer([template.replace("{}", name) for name in names]).ids
        if same := prompts.alike(names, map(bytes, ids)):
            advice = "its vocabulary cannot spell them, or the templates are too long for text.max_tokens"
            log.warning("The model reads the classes %r and %r as the same tokens: %s.", *same[0][:2], advice)


def _confusions(test: Labelled, ranking: Ranking, mistaken: np.ndarray) -> list[Confusion]:
    pairs, counts = np.unique(np.stack([test.label, ranking.rival])[:, mistaken], axis=1, return_counts=True)
    found = []
    for place in np.argsort(-counts, kind="stable")[:_CONFUSIONS]:
        true, predicted = pairs[:, place]
        own = test.label == true
        examples = test.image[mistaken & own & (ranking.rival == predicted)][:_EXAMPLES].tolist()
        found.append(Confusion(test.names[true], test.names[predicted], int(counts[place]), int(own.sum()), examples))
    return found
