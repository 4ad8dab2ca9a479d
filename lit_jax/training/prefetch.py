"""Batches, prepared in a thread while earlier ones are in use."""

import collections
import time
from collections.abc import Iterator
from concurrent import futures
from typing import Generic, TypeVar

import jax

Item = TypeVar("Item")

AHEAD = 2


class Prefetcher(Generic[Item]):
    """Keeps the next `AHEAD` items of an iterator ready."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._items = items
        self._thread = futures.ThreadPoolExecutor(1)
        self._coming = collections.deque(self._thread.submit(next, items) for _ in range(AHEAD))

    def take(self, running: jax.Array) -> tuple[Item, float]:
        """Returns the next item, and the seconds that the devices stood idle for it.

        `running` is any output of the work that they were last given. Until it is ready, they are not idle.
        """
        coming = self._coming.popleft()
        self._coming.append(self._thread.submit(next, self._items))
        while not (coming.done() or running.is_ready()):  # type: ignore[attr-defined]
            futures.wait([coming], timeout=0.002)
        idle_since = time.perf_counter()
        return coming.result(), time.perf_counter() - idle_since

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
