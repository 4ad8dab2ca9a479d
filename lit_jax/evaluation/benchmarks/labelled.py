"""Images with their classes, as zero-shot classification and the probes take them."""

import dataclasses
import hashlib
import logging
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from input_pipeline.errors import InputError
from input_pipeline.pairs import Classes, ImageSet, Indices
from lit_jax.evaluation import outcomes

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Labelled:
    """`label[i]` is a right class of `image[i]`, in order of image. An image may have several, or none."""

    images: ImageSet
    image: Int[np.ndarray, " answers"]
    label: Int[np.ndarray, " answers"]
    names: list[str]  # what the data calls each class, by which other files and splits are matched
    split: str
    words: list[str] | None = None  # for prompts, where they differ: `Albatross` for the folder `001.Albatross`
    caveats: tuple[str, ...] = ()  # what qualifies any score on these images

    @classmethod
    def of(cls, classes: Classes, split: str) -> "Labelled":
        image, label = np.arange(len(classes.label)), classes.label
        sets = classes.label_sets
        if sets is not None:
            image, label = sets.value_parent_indices().to_numpy(), sets.flatten().to_numpy()
        names, words = list(classes.keys or classes.names), list(classes.names)
        labelled = cls(classes.pictures, image, label, names, classes.split or split, words if words != names else None)
        return labelled.where(label >= 0)

    @property
    def source(self) -> str:
        return self.images.unreadable.source

    @property
    def wanted(self) -> tuple[ImageSet, Indices]:
        return self.images, np.unique(self.image)

    def with_caveat(self, sentence: str) -> "Labelled":
        """Logs the sentence now, before the long work, and keeps it for the results. It must hold no path."""
        log.warning("%s", sentence)
        return dataclasses.replace(self, caveats=(*self.caveats, sentence))

    def without(self, images: Indices) -> "Labelled | None":
        """Leaves out these images. Returns None if none is left."""
        left = ~np.isin(self.image, images)
        return self.where(left) if left.any() else None

    def where(self, chosen: Bool[np.ndarray, " answers"], split: str | None = None) -> "Labelled":
        if not chosen.any():
            raise InputError(f"{self.source} has no image of a class that is to be scored.")
        return dataclasses.replace(self, image=self.image[chosen], label=self.label[chosen], split=split or self.split)

    def renamed(self, names: list[str], place: Int[np.ndarray, " classes"] | None = None) -> "Labelled":
        """Class `i` becomes `names[place[i]]`. A class whose place is -1 is dropped, with its images."""
        label = self.label if place is None else place[self.label]
        return dataclasses.replace(self, names=names, label=label, words=None).where(label >= 0)

    def queries(self, images: Indices) -> outcomes.Queries:
        """These images as queries that search for their classes."""
        keys = outcomes.image_keys(self.images)[images]
        return outcomes.Queries(keys, np.arange(len(images)), np.arange(len(self.names), dtype=np.uint64))

    def digest(self) -> str:
        return hashlib.sha256(repr((self.names, self.label.tolist())).encode()).hexdigest()

    def record(self, readable: int, total: int) -> dict[str, Any]:
        return {
            "source": self.source,
            "split": self.split,
            "pictures": readable,
            "unreadable": total - readable,
            "classes": len(self.names),
            "classes_with_pictures": len(np.unique(self.label)),
        }
