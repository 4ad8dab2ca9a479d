"""Images with their classes, as zero-shot classification and the probes take them."""

import dataclasses
import hashlib
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from input_pipeline.errors import InputError
from input_pipeline.pairs import Classes, ImageSet, Indices


@dataclasses.dataclass(frozen=True)
class Labelled:
    """`label[i]` is a right class of `image[i]`, in order of image. An image may have several, or none."""

    images: ImageSet
    image: Int[np.ndarray, " answers"]
    label: Int[np.ndarray, " answers"]
    names: list[str]  # what the data calls each class, by which other files and splits are matched
    split: str
    words: list[str] | None = None  # for prompts, where they differ: `Albatross` for the folder `001.Albatross`

    @classmethod
    def of(cls, classes: Classes, split: str) -> "Labelled":
        image, label = np.arange(len(classes.label)), classes.label
        if (sets := classes.label_sets) is not None:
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

    def where(self, kept: Bool[np.ndarray, " answers"], split: str | None = None) -> "Labelled":
        if not kept.any():
            raise InputError(f"{self.source} has no image of a class that is to be scored.")
        return dataclasses.replace(self, image=self.image[kept], label=self.label[kept], split=split or self.split)

    def renamed(self, names: list[str], place: Int[np.ndarray, " classes"] | None = None) -> "Labelled":
        """Class `i` becomes `names[place[i]]`. A class whose place is -1 is dropped, with its images."""
        label = self.label if place is None else place[self.label]
        return dataclasses.replace(self, names=names, label=label, words=None).where(label >= 0)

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
