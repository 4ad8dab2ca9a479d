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

    def add(self, image: int, reason: str) -> None:
        if image in self.reasons:
            return
        self.reasons[image] = reason
        if len(self.reasons) > self.limit * self.total or len(self.reasons) == self.total:
            elsewhere = "If they are elsewhere, name the folder with --config.data.image_folder. " * (
                "No such" in reason
            )
            raise InputError(
                f"More than {self.limit * 100:g}% of the {self.total:,} pictures of {self.source} cannot be read. "
                f"The first: {next(iter(self.reasons.values()))}. "
                f"{elsewhere}Mend them, or allow a larger share with --config.data.max_unreadable."
            )
        if len(self.reasons) <= self.NAMED:
            log.warning("Leaving out %s.", reason)

    def sift(self, images: Iterable[int], faults: Sequence[str]) -> Bool[np.ndarray, " images"]:
        """Notes the faults of a loaded batch, and says which of its images have none."""
        for image, fault in zip(images, faults, strict=True):
            if fault:
                self.add(int(image), fault)
        return np.array([not fault for fault in faults])
