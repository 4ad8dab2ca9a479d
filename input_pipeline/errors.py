"""How a fault in the user's input is reported."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool

log = logging.getLogger(__name__)


class InputError(ValueError):
    """A fault that the user can mend. The command line prints its message and no traceback."""


class StorageError(InputError, OSError):
    """A disk or bucket failed. That says nothing about the data, which must not count as damaged or unreadable."""


class Unreadable:
    """Names and counts a source's unreadable images, and stops the run when they pass a share of it."""

    NAMED = 20  # a wrong base folder would otherwise print millions of lines

    def __init__(self, source: str, total: int, limit: float) -> None:
        self.source, self.total, self.limit = source, total, limit
        self.reasons: dict[int, str] = {}
        self.slack = 0.0  # how many more than the limit it takes

    @property
    def first(self) -> str:
        return next(iter(self.reasons.values()), "")

    def share_allowance(self, lanes: int) -> None:
        """Bad images cluster, so one of several lanes may use up some of the others' allowance."""
        self.slack = min(self.limit * self.total * (lanes - 1), max(self.total / 4, 100))

    def error(self, pictures: str, example: str) -> InputError:
        elsewhere = "If they are elsewhere, name the folder with --config.data.image_folder. " * ("No such" in example)
        return InputError(
            f"More than {self.limit * 100:g}% of {pictures} of {self.source} cannot be read. The first: {example}. "
            f"{elsewhere}Mend them, or allow a larger share with --config.data.max_unreadable."
        )

    def add(self, image: int, reason: str) -> None:
        if image in self.reasons:
            return
        self.reasons[image] = reason
        count = len(self.reasons)
        if count > self.limit * self.total + self.slack or (count == self.total and not self.slack):
            raise self.error(f"the {self.total:,} images{' in one lane' * bool(self.slack)}", self.first)
        if len(self.reasons) <= self.NAMED:
            log.warning("Leaving out %s.", reason)

    def sift(self, images: Iterable[int], faults: Sequence[str]) -> Bool[np.ndarray, " images"]:
        """Notes the faults of a loaded batch, and says which of its images have none."""
        for image, fault in zip(images, faults, strict=True):
            if fault:
                self.add(int(image), fault)
        return np.array([not fault for fault in faults])
