"""The few-shot and linear probe task: fitted on one set of labelled images, and scored on another."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from input_pipeline.errors import InputError
from input_pipeline.pairs import ImageSet, Indices
from lit_jax.evaluation import metrics, probes
from lit_jax.evaluation.benchmarks.labelled import Labelled
from lit_jax.evaluation.ranking import Labels
from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.tasks.embedder import Embedder

log = logging.getLogger(__name__)

SEEDS = (0, 1, 2)  # of the few-shot draws


@dataclasses.dataclass(frozen=True)
class Probing:
    train: Labelled
    test: Labelled
    shots: Sequence[int]
    linear: bool
    name: str = ""

    @classmethod
    def of(cls, train: Labelled, test: Labelled, shots: Sequence[int], linear: bool, name: str = "") -> "Probing":
        """Gives `test` the class numbers of `train`, and refuses what cannot be probed."""
        for part in (train, test):
            if len(np.unique(part.image)) < len(part.image):
                raise InputError(f"A probe needs one class for each image, and {part.source} has several.")
        if train.names != test.names:
            test = _with_classes_of(train, test)
        sizes = np.bincount(train.label, minlength=len(train.names))
        needed = max(shots, default=1)
        for label in np.union1d(train.label, test.label):
            if sizes[label] < needed:
                raise InputError(
                    f"The probes need {needed} training images a class, and {train.source} has {sizes[label]} of "
                    f"{train.names[label]!r}. Add images, or lower --config.eval.few_shot."
                )
        return cls(train, test, sorted(set(shots)), linear, name)

    @functools.cached_property
    def places(self) -> list[Labels]:
        return [probes.places_in_class(self.train.label, seed) for seed in SEEDS]

    def used(self, linear: bool) -> np.ndarray:
        """Which training images to embed: all for the linear probe, or else those of the few-shot draws."""
        if linear:
            return np.ones(len(self.train.label), bool)
        return np.min(self.places, axis=0) < max(self.shots, default=0)

    @property
    def scored(self) -> tuple[ImageSet, Indices]:
        return self.test.wanted

    @property
    def wanted(self) -> list[tuple[ImageSet, Indices]]:
        return [(self.train.images, self.train.image[self.used(self.linear)]), self.scored]

    def without(self, images: Indices) -> "Probing | None":
        """Leaves out these test images. Returns None if none is left."""
        test = self.test.without(images)
        if test is None:
            return None
        return dataclasses.replace(self, test=test)

    def digest(self) -> str:
        return self.train.digest()

    def evaluate(self, embedder: Embedder, full: bool) -> Evaluation:
        linear = self.linear and full
        if not (linear or self.shots):
            return Evaluation()
        key = (
            id(self),
            linear,
            id(embedder.sides.image),
            embedder.model.compute,
        )  # a locked tower's scores never change
        return embedder.image_cache.get(key, lambda: self._fit(embedder, linear))

    def _fit(self, embedder: Embedder, linear: bool) -> Evaluation:
        classes, mesh = len(self.train.names), embedder.model.mesh
        rows = np.flatnonzero(self.used(linear))
        features, readable = embedder.features(self.train.images, self.train.image[rows])
        rows = rows[readable]
        labels = self.train.label[rows]
        test, tested = embedder.features(*self.scored)
        answers = self.test.label[tested]
        queries = self.test.queries(self.test.image[tested])

        record: dict[str, Any] = {"kind": "probes"} | self.test.record(len(test), len(tested))
        record["train"] = {"source": self.train.source, "split": self.train.split, "pictures": len(rows)}
        found = Evaluation(caveats=list(self.test.caveats))
        for shots in self.shots:
            draws = [places[rows] < shots for places in self.places]
            fitted = [probes.ridge(features[draw], labels[draw], classes) for draw in draws]
            hits = np.stack([probe.hits(test, answers, mesh) for probe in fitted])
            found |= Evaluation.of(queries, {f"few_shot_{shots}": hits.mean(axis=0)})
            record.setdefault("few_shot_by_seed", {})[str(shots)] = hits.mean(axis=1).tolist()
        if linear:
            log.info("Fitting the linear probe on %s images of %s.", f"{len(features):,}", self.train.source)
            record["l2"] = probes.choose_l2(features, labels, classes, mesh)
            hits = probes.logistic(features, labels, classes, record["l2"], mesh).hits(test, answers, mesh)
            found |= Evaluation.of(queries, {"linear_probe": hits})
            found |= metrics.mean_per_class("linear_probe_mean_per_class", queries, answers, hits)
        task = f"{self.name}/probes" if self.name else "probes"
        return found.under(self.name) | Evaluation(tasks={task: record})


def _with_classes_of(train: Labelled, test: Labelled) -> Labelled:
    """Gives the classes of `test` the numbers that they have in `train`."""
    number = {name: place for place, name in enumerate(train.names)}
    for label in np.unique(test.label):
        if test.names[label] not in number:
            raise InputError(f"{train.source} has no class {test.names[label]!r}, which {test.source} has.")
    return test.renamed(train.names, np.array([number.get(name, -1) for name in test.names]))
