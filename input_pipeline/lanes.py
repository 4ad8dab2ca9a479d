"""Lanes: fixed parts of a large data set, each of which fills a fixed stretch of every batch's rows.

A host opens, embeds and tokenizes only the lanes of its rows, so its cost follows its share. The lanes do not depend on
the hosts, and so neither do the batches. A small data set is one lane, which all hosts hold.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

Item = TypeVar("Item")

# Sends a JSON value to all hosts at once. Calling what it returns waits for theirs, in order of host.
Channel = Callable[[Any], Callable[[], list[Any]]]


def _alone() -> Channel:
    return lambda value: lambda: [value]


@dataclasses.dataclass(frozen=True)
class Host:
    """One of a run's processes. All must open their channels, and send on each, in the same order."""

    index: int = 0
    count: int = 1
    channel: Callable[[], Channel] = _alone

    def share(self, rows: int) -> slice:
        return slice(rows * self.index // self.count, rows * (self.index + 1) // self.count)

    def gather(self, value: Any) -> list[Any]:
        return self.channel()(value)()

    def largest(self, items: Iterator[tuple[Item, list[int]]], stretch: int) -> Iterator[tuple[Item, list[int]]]:
        """Replaces each item's numbers by the largest that any host has for it.

        They are sent `stretch` items at once, and a stretch before they are needed, so that no host waits for another.
        """
        return items if self.count == 1 else _largest(items, stretch, self.channel())


def _largest(items: Iterator[tuple[Item, list[int]]], stretch: int, send: Channel) -> Iterator[tuple[Item, list[int]]]:
    held: collections.deque[Item] = collections.deque()
    sent: collections.deque[Callable[[], list[Any]]] = collections.deque()
    agreed: collections.deque[list[int]] = collections.deque()

    def take() -> tuple[Item, list[int]]:
        if not agreed:
            agreed.extend([*map(max, zip(*hosts, strict=True))] for hosts in zip(*sent.popleft()(), strict=True))
        return held.popleft(), agreed.popleft()

    unsent = []
    for item, numbers in items:
        held.append(item)
        unsent.append(numbers)
        if len(unsent) == stretch:
            sent.append(send(unsent))
            unsent = []
        if len(held) > 2 * stretch:
            yield take()
    if unsent:
        sent.append(send(unsent))
    while held:
        yield take()


class Lane(NamedTuple):
    number: int
    lanes: "Lanes"

    @property
    def hosts(self) -> range:
        """Those that have rows in this lane."""
        return _overlapping(self.number, self.lanes.count, self.lanes.host.count)

    @property
    def tag(self) -> str:
        """Its name among a store's shards."""
        return f"{self.number}of{self.lanes.count}" if self.lanes.count > 1 else ""


@dataclasses.dataclass(frozen=True)
class Lanes:
    """A run's lanes, as one host sees them.

    Attributes:
        count: How many there are in all.
        host: This one.
        kept: The folder in which the run keeps what a restart would otherwise make again.
        unchanged: The user says that no image has changed since that was made.
    """

    count: int = 1
    host: Host = Host()
    kept: Path | None = None
    unchanged: bool = False

    @property
    def mine(self) -> list[Lane]:
        return [Lane(number, self) for number in _overlapping(self.host.index, self.host.count, self.count)]

    def gather(self, values: Sequence[Any]) -> list[Any]:
        """From a JSON value for each of this host's lanes, one for every lane: that of its first host."""
        answers, hosts = self.host.gather(list(values)), self.host.count
        first = [Lane(number, self).hosts[0] for number in range(self.count)]
        return [answers[host][lane - _overlapping(host, hosts, self.count)[0]] for lane, host in enumerate(first)]


def _overlapping(part: int, parts: int, others: int) -> range:
    """Cut a batch into `parts`, and again into `others`. These are the others that share rows with `part`."""
    return range(part * others // parts, -(-(part + 1) * others // parts))
