"""The images or captions of one source that a run wants embedded, as one host holds them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from input_pipeline.embeddings.captions import Captions
from input_pipeline.embeddings.store import Subset
from input_pipeline.host import Host
from input_pipeline.lanes import Lanes
from input_pipeline.pairs import ImageSet, Indices


class Part(NamedTuple):
    """What is wanted of one lane."""

    inputs: ImageSet  # images or captions
    chosen: Indices


@dataclasses.dataclass(frozen=True)
class Wanted:
    """One source's images or captions, as this host holds them. All hosts must make the same calls.

    Attributes:
        inputs: Those of each of this host's lanes.
        lanes: How the source is divided.
        chosen: The ones that are wanted of each lane, if not all of them are.
    """

    inputs: Sequence[ImageSet]
    lanes: Lanes
    chosen: Sequence[Indices] | None = None

    @classmethod
    def on_every_host(cls, inputs: ImageSet, chosen: Indices | None, host: Host) -> "Wanted":
        """For a source that every host holds whole, such as evaluation data."""
        return cls([inputs], Lanes(host=host), None if chosen is None else [chosen])

    @functools.cached_property
    def parts(self) -> list[Part]:
        """What is wanted of each lane. It is worked out late, since it hashes every caption."""
        if self.chosen is not None:
            return [Part(inputs, chosen) for inputs, chosen in zip(self.inputs, self.chosen, strict=True)]
        return [Part(inputs, _distinct(inputs)) for inputs in self.inputs]

    @property
    def source(self) -> str:
        return self.inputs[0].unreadable.source

    def total(self, counts: Sequence[int]) -> int:
        """Takes a count for each part, and returns the sum over the whole source."""
        return sum(self.lanes.gather(counts))

    def count_unreadable(self) -> tuple[int, int]:
        """Returns how many of the source's images any host has found unreadable, and how many images it has."""
        mine = {}
        for lane, inputs in zip(self.lanes.mine, self.inputs, strict=True):
            mine[str(lane.number)] = [int(image) for image in inputs.unreadable.reasons]
        unreadable: set[tuple[str, int]] = set()
        for by_lane in self.lanes.host.gather(mine):
            for lane_number, images in by_lane.items():
                unreadable.update((lane_number, image) for image in images)
        return len(unreadable), self.total([len(inputs) for inputs in self.inputs])


def _distinct(inputs: ImageSet) -> Indices:
    """A source lists each image once, but a caption as often as it occurs."""
    if isinstance(inputs, Captions):
        return inputs.distinct
    return np.arange(len(inputs))


def subset_of(sources: Sequence[Wanted]) -> Subset:
    """Returns the part of a store that this host needs for these sources."""
    tags: set[str] = set()
    identities = [np.zeros((0, 2), np.uint64)]
    for source in sources:
        tags.update(lane.tag for lane in source.lanes.mine)
        identities.extend(part.inputs.identities[part.chosen] for part in source.parts)
    return Subset(tags, np.concatenate(identities))
