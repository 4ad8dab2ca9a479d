"""Zero-shot classification with an ensemble of prompts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from input_pipeline.dataset import ImageSet
from lit_jax.evaluation import intervals, metrics
from lit_jax.evaluation.embedder import Embedder
from lit_jax.evaluation.images import Indices
from lit_jax.evaluation.intervals import Estimate
from lit_jax.evaluation.labelled import Labelled
from lit_jax.evaluation.metrics import Embeddings, Labels, Ranking
from lit_jax.evaluation.results import Confusion, Confusions, Evaluation, under

_CONFUSIONS, _EXAMPLES = 20, 4


def accuracies(
    images: Embeddings, image: Labels, label: Labels, classes: Embeddings, names: Sequence[str], mesh: Mesh | None
) -> tuple[dict[str, Estimate], Ranking]:
    """Of the answers `(image[i], label[i])`. An image with several is right if any of them is among its best.

    Classes of one name, such as ImageNet's two of "missile", tie whatever the model. They stay separate and share the
    places that they tie for, which is what any way of breaking the tie gives on average.
    """
    _, name, copies = np.unique(names, return_inverse=True, return_counts=True)
    ranking = metrics.rank(images[image], name[label], classes, name, mesh=mesh)

    def credit(k: int) -> Float[np.ndarray, " images"]:
        return np.bincount(image, np.clip((k + 1 - ranking.rank) / copies[name[label]], 0, 1)).clip(max=1)

    found = {f"zero_shot_top{k}": intervals.share(credit(k)) for k in (1, 5)}
    if len(image) == len(images):
        found["zero_shot_mean_per_class"] = intervals.share_per_class(credit(1), label)
    return found, ranking


@dataclasses.dataclass(frozen=True)
class ZeroShot:
    test: Labelled
    templates: Sequence[str]
    templates_from: str
    names_from: str
    name: str = ""

    @property
    def wanted(self) -> list[tuple[ImageSet, Indices]]:
        return [self.test.wanted]

    def digest(self) -> str:
        return self.test.digest()

    def evaluate(self, embedder: Embedder, full: bool) -> Evaluation:
        pictures, chosen = self.test.wanted
        images, readable = embedder.images(pictures, chosen)
        test = self.test.where(np.isin(self.test.image, chosen[readable]))
        image = np.searchsorted(chosen[readable], test.image)
        classes = embedder.classes(test.names, self.templates)
        estimates, ranking = accuracies(images, image, test.label, classes, test.names, embedder.model.mesh)

        task = self.name or "zero_shot"
        prompts: dict[str, Any] = {"templates_from": self.templates_from, "templates": list(self.templates)}
        prompts |= {"class_names_from": self.names_from, "class_names": test.names}
        found = Evaluation(under(self.name, estimates), {task: {"kind": "zero_shot"} | test.record(readable) | prompts})
        if full:
            alone = np.bincount(image)[image] == 1  # with several right classes, "the true class" has no meaning
            found.confusions[task] = Confusions(pictures, _confusions(test, ranking, alone & (ranking.rank > 1)))
            positive = metrics.cosines(images, image, classes, test.label)
            first = test.label[np.unique(image, return_index=True)[1]]
            found.similarities[task] = metrics.histograms(positive, images, first, classes, np.arange(len(classes)))
        return found


def _confusions(test: Labelled, ranking: Ranking, mistaken: np.ndarray) -> list[Confusion]:
    pairs, counts = np.unique(np.stack([test.label, ranking.rival])[:, mistaken], axis=1, return_counts=True)
    found = []
    for place in np.argsort(-counts, kind="stable")[:_CONFUSIONS]:
        true, predicted = pairs[:, place]
        own = test.label == true
        examples = test.image[mistaken & own & (ranking.rival == predicted)][:_EXAMPLES].tolist()
        found.append(Confusion(test.names[true], test.names[predicted], int(counts[place]), int(own.sum()), examples))
    return found
