"""One of a run's processes, and how it exchanges small values with the others."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")

# Sends a JSON value to all hosts at once. Calling what it returns waits for their values, in order of host.
Channel = Callable[[Any], Callable[[], list[Any]]]


def _channel_to_itself() -> Channel:
    def send(value: Any) -> Callable[[], list[Any]]:
        return lambda: [value]

    return send


@dataclasses.dataclass(frozen=True)
class Host:
    """One of a run's processes. All must open their channels, and send on each, in the same order."""

    index: int = 0
    count: int = 1
    channel: Callable[[], Channel] = _channel_to_itself

    def rows_of(self, batch_size: int) -> slice:
        """Returns this host's rows of a global batch."""
        start = batch_size * self.index // self.count
        stop = batch_size * (self.index + 1) // self.count
        return slice(start, stop)

    def gather(self, value: Any) -> list[Any]:
        """Returns every host's `value`, which must be fit for JSON."""
        send = self.channel()
        receive = send(value)
        return receive()

    def largest(self, items: Iterator[tuple[Item, list[int]]], at_once: int) -> Iterator[tuple[Item, list[int]]]:
        """Replaces each item's numbers by the largest that any host has for it.

        The numbers of `at_once` items are sent together, well before they are needed, so that no host waits.
        """
        if self.count == 1:
            return items
        return _largest(items, at_once, self.channel())


def _largest(items: Iterator[tuple[Item, list[int]]], at_once: int, send: Channel) -> Iterator[tuple[Item, list[int]]]:
    waiting: collections.deque[tuple[list[Item], Callable[[], list[Any]]]] = collections.deque()

    def receive_oldest() -> Iterator[tuple[Item, list[int]]]:
        sent_items, receive = waiting.popleft()
        by_item = zip(*receive(), strict=True)
        for item, by_host in zip(sent_items, by_item, strict=True):
            yield item, [max(numbers) for numbers in zip(*by_host, strict=True)]

    while some := list(itertools.islice(items, at_once)):
        receive = send([numbers for _, numbers in some])
        waiting.append(([item for item, _ in some], receive))
        if len(waiting) > 1:
            yield from receive_oldest()
    while waiting:
        yield from receive_oldest()
