"""The result of an evaluation: scores, what they were measured on, and examples for the report."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from input_pipeline.pairs import ImageSet
from lit_jax.evaluation import scores
from lit_jax.evaluation.intervals import Estimate


@dataclass(frozen=True)
class Confusion:
    true: str
    predicted: str
    count: int
    of: int  # the true class's images
    examples: list[int]  # a few of the mistaken images


@dataclass(frozen=True)
class Confusions:
    images: ImageSet
    pairs: list[Confusion]  # the most frequent first


@dataclass(frozen=True)
class Hit:
    image: int
    cosine: float
    right: bool


@dataclass(frozen=True)
class Query:
    caption: str
    image: int  # its own
    rank: int
    hits: list[Hit]  # the best ten


@dataclass(frozen=True)
class Gallery:
    images: ImageSet
    queries: list[Query]  # evenly spaced from the best rank to the worst, so that the page does not flatter


@dataclass(frozen=True)
class Pair:
    image: int
    caption: str
    cosine: float


@dataclass(frozen=True)
class LeastAligned:
    images: ImageSet
    pairs: list[Pair]  # the worst first


@dataclass(frozen=True)
class Histograms:
    """The cosines of all positive pairs, and of a sample of negative ones."""

    edges: list[float]
    positive: list[int]
    negative: list[int]


@dataclass(frozen=True)
class Evaluation:
    """What `lit_jax.evaluate` returns. `estimates` is keyed by score name, and the other fields by task name."""

    estimates: dict[str, Estimate] = field(default_factory=dict)
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    confusions: dict[str, Confusions] = field(default_factory=dict)
    galleries: dict[str, Gallery] = field(default_factory=dict)
    similarities: dict[str, Histograms] = field(default_factory=dict)
    least_aligned: dict[str, LeastAligned] = field(default_factory=dict)
    ranks: dict[str, list[tuple[int, int, int]]] = field(default_factory=dict)  # a caption's row, group and rank

    @property
    def scores(self) -> dict[str, float]:
        return {name: estimate.value for name, estimate in self.estimates.items()}

    @property
    def intervals(self) -> dict[str, list[float]]:
        return {name: [estimate.low, estimate.high] for name, estimate in self.estimates.items()}

    def record(self) -> dict[str, Any]:
        """The evaluation's part of results.json."""
        return {"scores": self.scores, "intervals": self.intervals, "tasks": self.tasks}

    def __or__(self, other: "Evaluation") -> "Evaluation":
        return Evaluation(*(getattr(self, f.name) | getattr(other, f.name) for f in dataclasses.fields(self)))

    def __repr__(self) -> str:
        """A table of the scores. Those of single languages are left to `scores`."""
        shown = scores.informative(self.estimates, self.tasks)
        shown = {name: estimate for name, estimate in shown.items() if not name.startswith("language_")}
        width = max((len(scores.label(name)) for name in shown), default=0)
        lines = [f"{'':<{width}}{'score':>9}   95% interval"]
        for name, estimate in shown.items():
            value, low, high = (scores.show(name, number) for number in estimate)
            unit = "%" if scores.is_share(name) else " "
            lines.append(f"{scores.label(name):<{width}}{value:>9}{unit}  {low} to {high}")
        return "\n".join(lines)


def under(part: str, estimates: dict[str, Estimate]) -> dict[str, Estimate]:
    """Prefixes score names with a named task or a language. The user's own data has no prefix."""
    return {f"{part}/{name}" if part else name: estimate for name, estimate in estimates.items()}
