"""The geometry of a chart. `templates/parts.html` draws it as SVG."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

MAX_POINTS = 300
MAX_MARKED = 12  # a line of so few points shows each


@dataclasses.dataclass(frozen=True)
class Series:
    name: str
    x: ArrayLike
    y: ArrayLike
    style: Literal["line", "marked", "dashed", "area", "points"] = "line"
    colour: int | None = None  # None: by its place in the chart
    labels: Sequence[str] = ()  # of the points


@dataclasses.dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]  # the first and last are its ends
    logit: bool = False  # of percentages

    @classmethod
    def around(cls, title: str, values: np.ndarray) -> "Axis":
        """A linear axis that holds `values`, with ticks at round numbers."""
        low, high = float(values.min()), float(values.max())
        if high - low <= 1e-3 * abs(high):  # flat
            high = low + (abs(low) / 10 or 1)
        rough = (high - low) / 5
        power = 10 ** math.floor(math.log10(rough))
        round_steps = [factor * power for factor in (1, 2, 5, 10)]
        step = next(step for step in round_steps if step >= rough * 0.999)
        first = math.floor(low / step + 1e-6)  # the margins keep a rounding error from adding a tick
        last = math.ceil(high / step - 1e-6)
        return cls(title, [n * step for n in range(first, last + 1)])

    @classmethod
    def of_percentages(cls, title: str, values: np.ndarray) -> "Axis":
        """A logit axis that holds `values`, which are percentages."""
        ticks = np.array([0.01, 0.1, 1, 2, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 98, 99, 99.9, 99.99])
        inner = ticks[1:-1]
        first = inner.searchsorted(values.min())
        last = inner.searchsorted(values.max(), "right") + 1
        count = last - first + 1
        stride = 1 + count // 10  # so that their labels do not crowd
        return cls(title, [*ticks[first:last:stride], ticks[last]], logit=True)

    def place(self, values: ArrayLike) -> np.ndarray:
        """Where `values` lie along the axis, from 0 to 1."""
        scale = logit if self.logit else np.asarray
        low, high = scale([self.ticks[0], self.ticks[-1]])
        return (scale(values) - low) / (high - low)

    @property
    def marks(self) -> list[tuple[float, str]]:
        return list(zip(self.place(self.ticks).tolist(), map(_short, self.ticks), strict=True))


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[Series]
    x: Axis
    y: Axis
    width: int = 290  # of the area inside the axes
    height: int = 170

    @classmethod
    def of(cls, title: str, series: Sequence[Series], x: str, y: str = "") -> "Chart":
        """A chart with linear axes that hold every series."""
        xs = np.concatenate([each.x for each in series])
        ys = np.concatenate([each.y for each in series])
        return cls(title, series, Axis.around(x, xs), Axis.around(y, ys))

    def points(self, series: Series) -> list[tuple[float, float]]:
        """Where a series' points are drawn, from the top left corner."""
        across = self.width * self.x.place(series.x)
        down = self.height * (1 - self.y.place(series.y))
        return list(zip(across.round(1).tolist(), down.round(1).tolist(), strict=True))


def curve(name: str, x: Sequence[float], y: Sequence[float], dashed: bool = False) -> Series:
    """A line. A long one is averaged over neighbouring points, but for its ends, so that a page stays small."""
    points = np.array([x, y], float).T
    if len(points) > MAX_POINTS:
        means = [part.mean(axis=0) for part in np.array_split(points[1:-1], MAX_POINTS - 2)]
        points = np.array([points[0], *means, points[-1]])
    xs, ys = points.T
    if dashed:
        return Series(name, xs, ys, "dashed")
    if len(points) <= MAX_MARKED:
        return Series(name, xs, ys, "marked")
    return Series(name, xs, ys, "line")


def outline(name: str, heights: Float[np.ndarray, " bins"], edges: Float[np.ndarray, " bins+1"]) -> Series:
    """The outline of a histogram."""
    return Series(name, edges.repeat(2), np.pad(heights.repeat(2), 1), "area")


def logit(percent: ArrayLike) -> np.ndarray:
    fraction = np.clip(np.asarray(percent) / 100, 1e-4, 1 - 1e-4)
    return np.log(fraction / (1 - fraction))


def _short(value: float) -> str:
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if abs(value) >= size:
            return f"{value / size:g}{unit}"
    return f"{value:g}"
