"""The page of --mode=dedup: training images beside their nearest evaluation images, around the threshold."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from input_pipeline.pairs import ImageSet
from lit_jax.reports import charts, render

LISTED, SPARED = 200, 12  # the most pairs shown from the threshold up, and below it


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
    heights, edges = np.histogram(nearest.cosine, 50, (min(nearest.cosine.min(), threshold - 0.1), 1))
    series = [
        charts.outline("", heights, edges),
        charts.Series("threshold", [threshold, threshold], [0, heights.max()], "dashed"),
    ]
    twins = [np.unique(nearest.twin[:count][nearest.source[:count] == i]) for i in range(len(nearest.sources))]
    render.write(
        path,
        "duplicates.html",
        train=nearest.train,
        compared=len(nearest.cosine),
        count=count,
        threshold=threshold,
        table=table,
        sources=zip(nearest.sources, map(len, twins), strict=True),
        histogram=charts.Chart.of("Each training image's nearest", series, "cosine", "images"),
        listed=list(nearest.matches(np.linspace(0, count - 1, min(count, LISTED)).round().astype(int).tolist())),
        spared=list(nearest.matches(range(count, min(count + SPARED, len(nearest.cosine))))),
    )
