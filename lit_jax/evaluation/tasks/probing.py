"""The few-shot and linear probe task: fitted on one set of labelled images, and scored on another."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from input_pipeline.errors import InputError
from input_pipeline.pairs import ImageSet, Indices
from lit_jax.evaluation import intervals, probes
from lit_jax.evaluation.benchmarks.labelled import Labelled
from lit_jax.evaluation.metrics import Labels
from lit_jax.evaluation.results import Evaluation, under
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
            known = {name: place for place, name in enumerate(train.names)}
            if missing := [test.names[label] for label in np.unique(test.label) if test.names[label] not in known]:
                raise InputError(f"{train.source} has no class {missing[0]!r}, which {test.source} has.")
            test = test.renamed(train.names, np.array([known.get(name, -1) for name in test.names]))
        sizes, needed = np.bincount(train.label, minlength=len(train.names)), max(shots, default=1)
        if short := [label for label in np.union1d(train.label, test.label) if sizes[label] < needed]:
            raise InputError(
                f"The probes need {needed} training images a class, and {train.source} has {sizes[short[0]]} of "
                f"{train.names[short[0]]!r}. Add images, or lower --config.eval.few_shot."
            )
        return cls(train, test, sorted(set(shots)), linear, name)

    @functools.cached_property
    def places(self) -> list[Labels]:
        return [probes.places_in_class(self.train.label, seed) for seed in SEEDS]

    def used(self, linear: bool) -> np.ndarray:
        """Which training images to embed: all for the linear probe, or else those of the few-shot draws."""
        return linear | (np.min(self.places, axis=0) < max(self.shots, default=0))

    @property
    def wanted(self) -> list[tuple[ImageSet, Indices]]:
        return [(self.train.images, self.train.image[self.used(self.linear)]), self.test.wanted]

    def digest(self) -> str:
        return self.train.digest()

    def evaluate(self, embedder: Embedder, full: bool) -> Evaluation:
        linear = self.linear and full
        if not (linear or self.shots):
            return Evaluation()
        key = (id(self), linear, id(embedder.store), embedder.model.compute)  # a locked tower's scores never change
        return embedder.image_cache.get(key, lambda: self._fit(embedder, linear))

    def _fit(self, embedder: Embedder, linear: bool) -> Evaluation:
        rows, classes, mesh = np.flatnonzero(self.used(linear)), len(self.train.names), embedder.model.mesh
        x, readable = embedder.features(self.train.images, self.train.image[rows])
        rows = rows[readable]
        y, (test, tested) = self.train.label[rows], embedder.features(*self.test.wanted)
        answers = self.test.label[tested]

        record: dict[str, Any] = {"kind": "probes"} | self.test.record(len(test), len(tested))
        record["train"] = {"source": self.train.source, "split": self.train.split, "pictures": len(rows)}
        estimates = {}
        for shots in self.shots:
            draws = (places[rows] < shots for places in self.places)
            hits = np.stack([probes.ridge(x[draw], y[draw], classes).hits(test, answers, mesh) for draw in draws])
            estimates[f"few_shot_{shots}"] = intervals.share(hits.mean(axis=0))
            record.setdefault("few_shot_by_seed", {})[str(shots)] = hits.mean(axis=1).tolist()
        if linear:
            log.info("Fitting the linear probe on %s images of %s.", f"{len(x):,}", self.train.source)
            record["l2"] = probes.choose_l2(x, y, classes, mesh)
            hits = probes.logistic(x, y, classes, record["l2"], mesh).hits(test, answers, mesh)
            estimates["linear_probe"] = intervals.share(hits)
            estimates["linear_probe_mean_per_class"] = intervals.share_per_class(hits, answers)
        return Evaluation(under(self.name, estimates), {f"{self.name}/probes".lstrip("/"): record})
