"""The zero-shot classification task, with an ensemble of prompts."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from input_pipeline.pairs import ImageSet, Indices
from input_pipeline.text.tokenizer import Tokenizer
from lit_jax.evaluation import examples, metrics
from lit_jax.evaluation.benchmarks import prompts
from lit_jax.evaluation.benchmarks.labelled import Labelled
from lit_jax.evaluation.ranking import Embeddings, Relevance
from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.tasks.embedder import Embedder

log = logging.getLogger(__name__)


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
    def scored(self) -> tuple[ImageSet, Indices]:
        return self.test.wanted

    @property
    def wanted(self) -> list[tuple[ImageSet, Indices]]:
        return [self.scored]

    def digest(self) -> str:
        return self.test.digest()

    def without(self, images: Indices) -> "ZeroShot | None":
        """Leaves out these images. Returns None if none is left."""
        test = self.test.without(images)
        if test is None:
            return None
        return dataclasses.replace(self, test=test)

    def evaluate(self, embedder: Embedder, full: bool) -> Evaluation:
        _, chosen = self.scored
        images, readable = embedder.images(*self.scored)
        test = self.test.where(np.isin(self.test.image, readable))
        image = np.searchsorted(readable, test.image)
        classes = self._embed_classes(embedder)
        relevance = Relevance.of(image, test.label, (len(images), len(classes)))
        search = metrics.Search(images, classes, relevance, test.queries(readable))

        found, ranking = metrics.zero_shot(search, embedder.model.mesh)
        if len(image) == len(images):  # each image has one class
            found |= metrics.mean_per_class("zero_shot_mean_per_class", search.asked, test.label, ranking.recall(1))
        else:
            found |= metrics.mean_average_precision("zero_shot_map", search, image, test.label)
        found = found.under(self.name)
        task = self.name or "zero_shot"
        found.tasks[task] = {
            "kind": "zero_shot",
            **test.record(len(readable), len(chosen)),
            "templates_from": self.templates_from,
            "templates": list(self.templates),
            "class_names_from": self.names_from,
            "class_names": self.class_names,
        }
        found.caveats.extend(test.caveats)
        if full:
            found.caveats.extend(self._same_tokens(embedder.model.bundle.tokenizer))
            found.confusions[task] = examples.confusions(test, ranking)
            found.similarities[task] = metrics.histograms(metrics.cosines(images, image, classes, test.label), search)
        return found

    def _embed_classes(self, embedder: Embedder) -> Embeddings:
        """Embeds each name once, so that classes of one name, such as ImageNet's two of "missile", tie exactly."""
        place = {name: place for place, name in enumerate(dict.fromkeys(self.class_names))}
        return embedder.classes(list(place), self.templates)[[place[name] for name in self.class_names]]

    def _same_tokens(self, tokenizer: Tokenizer) -> list[str]:
        """A caveat if the model cannot tell two classes apart. Names that are spelled alike got theirs when read."""
        names = list({prompts.plain(name): name for name in self.class_names}.values())
        template = min(self.templates, key=lambda template: template.index("{}"))
        ids = tokenizer([tokenizer.prompt(template, name) for name in names]).ids
        same = prompts.alike(names, map(bytes, ids))
        if not same:
            return []
        one, other, *_ = same[0]
        caveat = (
            f"The model reads the classes {one!r} and {other!r} as the same tokens: its vocabulary cannot spell them, "
            "or the templates are too long for text.max_tokens."
        )
        log.warning("%s", caveat)
        return [caveat]
