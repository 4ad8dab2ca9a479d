"""The search's time budget."""

import contextlib
import time
from collections.abc import Iterator

from lit_jax.runtime import hosts


class Clock:
    """Counts seconds from its making. All hosts read the first host's, so they must all ask, and then decide alike."""

    def __init__(self, minutes: float) -> None:
        self.budget = 60 * minutes
        self._began = time.monotonic()

    def spent(self) -> float:
        return hosts.this().gather(time.monotonic() - self._began)[0]

    def left(self) -> float:
        return self.budget - self.spent()

    def deadline(self, spent: float) -> float:
        """Returns the `time.monotonic()` of this host at which so many seconds will have been spent."""
        return self._began + spent

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves a download out of the count."""
        began = time.monotonic()
        yield
        self._began += time.monotonic() - began
