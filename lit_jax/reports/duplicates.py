"""The page of --mode=dedup: training images beside their nearest evaluation images, around the threshold."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from input_pipeline.pairs import ImageSet
from lit_jax.reports import charts, render

LISTED = 200  # the most pairs shown from the threshold up
SPARED = 12  # and below it


class Match(NamedTuple):
    image: int
    source: ImageSet
    twin: int
    cosine: float


@dataclasses.dataclass(frozen=True)
class Nearest:
    """Training images with their nearest evaluation images, the most alike first."""

    train: ImageSet
    sources: Sequence[ImageSet]
    image: Int[np.ndarray, " n"]
    source: Int[np.ndarray, " n"]
    twin: Int[np.ndarray, " n"]
    cosine: Float[np.ndarray, " n"]

    def matches(self, places: Sequence[int]) -> Iterator[Match]:
        for i in places:
            yield Match(int(self.image[i]), self.sources[self.source[i]], int(self.twin[i]), float(self.cosine[i]))


def write(path: Path, nearest: Nearest, count: int, threshold: float, table: Path) -> None:
    """Writes the page. The first `count` of `nearest` are the near-duplicates, and are listed in `table`."""
    lowest = min(nearest.cosine.min(), threshold - 0.1)
    heights, edges = np.histogram(nearest.cosine, 50, (lowest, 1))
    series = [
        charts.outline("", heights, edges),
        charts.Series("threshold", [threshold, threshold], [0, heights.max()], "dashed"),
    ]
    affected = []  # each evaluation source, and how many of its images have a near-duplicate
    for number, source in enumerate(nearest.sources):
        twins = nearest.twin[:count][nearest.source[:count] == number]
        affected.append((source, len(np.unique(twins))))
    evenly_spaced = np.linspace(0, count - 1, min(count, LISTED)).round().astype(int).tolist()
    just_below = range(count, min(count + SPARED, len(nearest.cosine)))
    render.write(
        path,
        "duplicates.html",
        train=nearest.train,
        compared=len(nearest.cosine),
        count=count,
        threshold=threshold,
        table=table,
        sources=affected,
        histogram=charts.Chart.of("Each training image's nearest", series, "cosine", "images"),
        listed=list(nearest.matches(evenly_spaced)),
        spared=list(nearest.matches(just_below)),
    )
