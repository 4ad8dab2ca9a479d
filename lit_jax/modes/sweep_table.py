"""A sweep's table: each variant's mean and spread over the seeds, and its paired gain over the first variant."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from input_pipeline.errors import printable
from input_pipeline.io import files
from lit_jax.evaluation import gains, intervals, scores
from lit_jax.evaluation.intervals import Estimate
from lit_jax.training.logging import summary
from lit_jax.workdir import Workdir

MEAN_R1 = "mean_r1"  # over both directions
COLUMNS = ("variant", "score", "seeds", "mean", "standard_deviation", "gain", "gain_low", "gain_high", "caveats")

Scores = dict[str, list[float]]  # each score's value under each seed


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str
    runs: dict[int, Workdir] = dataclasses.field(default_factory=dict)  # the finished ones, by seed

    def scores(self) -> Scores:
        values: Scores = {}
        for run in self.runs.values():
            found = run.read_results()["scores"]
            if found.keys() >= set(scores.RECALLS):
                found = {MEAN_R1: statistics.mean(found[name] for name in scores.RECALLS)} | found
            for name, value in found.items():
                values.setdefault(name, []).append(value)
        return values

    def caveats(self) -> list[str]:
        """Returns the sentences that qualify the scores of any seed."""
        found = [caveat for run in self.runs.values() for caveat in run.read_results().get("caveats", ())]
        return list(dict.fromkeys(found))

    def gains_over(self, other: "Variant") -> dict[str, Estimate]:
        """Returns the mean of the paired gains under the seeds that both have finished.

        The seeds are scored on the same images or on overlapping ones, so more seeds do not narrow the interval.
        """
        by_seed = [_gains(other.runs[seed], run) for seed, run in self.runs.items() if seed in other.runs]
        means = {}
        for name in self.scores():
            if by_seed and all(name in found for found in by_seed):
                means[name] = intervals.average([found[name] for found in by_seed], independent=False)
        return means


def _gains(before: Workdir, after: Workdir) -> dict[str, Estimate]:
    found = gains.between(gains.read(before.outcomes), gains.read(after.outcomes))
    if found.keys() >= set(scores.RECALLS):
        found[MEAN_R1] = intervals.average([found[name] for name in scores.RECALLS], independent=False)
    return found


class _Summary(NamedTuple):
    """What the table says of one variant."""

    scores: Scores
    gains: dict[str, Estimate]
    caveats: list[str]


def report(variants: Sequence[Variant], path: Path) -> None:
    """Writes every score to the CSV file at `path`, and prints the headline ones."""
    first, *others = variants
    summaries = {first.name: _Summary(first.scores(), {}, first.caveats())}
    for variant in others:
        gained, caveats = variant.gains_over(first), variant.caveats()
        if variant.runs and not gained:
            caveats.append(f"It has no paired gain: no record shows it and {first.name} scored on the same queries.")
        summaries[variant.name] = _Summary(variant.scores(), gained, caveats)
    _write(summaries, path)
    _show(summaries)


def _write(summaries: Mapping[str, _Summary], path: Path) -> None:
    rows = []
    for variant, found in summaries.items():
        caveats = " ".join(found.caveats)
        for name, values in found.scores.items():
            gain = found.gains.get(name, (None, None, None))
            rows.append((variant, name, len(values), statistics.mean(values), _spread(values), *gain, caveats))
    files.write_csv(path, [COLUMNS, *rows])


def _show(summaries: Mapping[str, _Summary]) -> None:
    means: dict[str, dict[str, str]] = {}
    gained: dict[str, dict[str, str]] = {}
    for variant, found in summaries.items():
        names = [name for name in found.scores if name.endswith(("1", "auroc", "ndcg_at_10"))]
        names = [name for name in names if scores.is_headline(name)]
        means[variant] = {name: mean_and_spread(name, found.scores[name]) for name in names}
        if found.gains:
            gained[variant] = {name: summary.gain(name, *found.gains[name]) for name in names if name in found.gains}

    _show_cells("Mean ± standard deviation over seeds, in percent", means)
    if gained:
        _show_cells(f"Paired gain over {next(iter(summaries))}, in points, with its 95% interval", gained)
    for variant, found in summaries.items():
        for caveat in found.caveats:
            print(printable(f"{variant}: {caveat}"))


def _show_cells(title: str, cells: Mapping[str, Mapping[str, str]]) -> None:
    """Prints a table with a row for each variant and a column for each score."""
    names = list(dict.fromkeys(name for row in cells.values() for name in row))
    lines = [["variant", *map(scores.label, names)]]
    for variant, row in cells.items():
        lines.append([variant, *(row.get(name, "") for name in names)])
    print(f"\n{title}\n")
    summary.show_table(lines)


def mean_and_spread(name: str, values: list[float]) -> str:
    """Writes a score's mean over the seeds, with its standard deviation if there are several."""
    mean, spread = scores.show(name, statistics.mean(values)), _spread(values)
    if spread is None:
        return mean
    return f"{mean} ± {scores.show(name, spread)}"


def _spread(values: list[float]) -> float | None:
    if len(values) < 2:
        return None
    return statistics.stdev(values)
