"""Several runs on one page: their scores side by side, what sets them apart, and their effective robustness."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline.io import files
from lit_jax.evaluation import scores
from lit_jax.reports import curves, render, robustness, tables
from lit_jax.reports.charts import Chart
from lit_jax.reports.tables import Score


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    results: tables.Results
    settings: Mapping[str, Any]  # by dotted name. Empty for a model that was trained elsewhere.
    metrics: curves.Lines


class Task(NamedTuple):
    title: str
    rows: dict[str, dict[str, Score]]
    best: dict[str, float]
    data: dict[str, list[str]]  # what it was scored on -> by which runs


def write(path: Path, runs: Sequence[Run]) -> None:
    numbered = {f"{number}. {run.name}": run for number, run in enumerate(runs, 1)}
    entries = [
        robustness.Entry(str(number), run.settings.get("loss.name", "trained elsewhere"), run.results["scores"])
        for number, run in enumerate(runs, 1)
    ]
    tasks = _tasks(numbered)
    render.write(
        path,
        "comparison.html",
        runs=numbered,
        differing=_differing([run.settings for run in runs if run.settings]),
        overview=_overview(numbered, tasks),
        tasks=tasks,
        shifts=robustness.shifts(entries),
        shifted=robustness.SHIFTED,
        curves=_curves(numbered),
    )


def is_one(path: Path) -> bool:
    """True if `write` made this file, and so may replace it."""
    start = files.read_range(path, 0, 1000)
    return b'content="lit_jax ' in start and b"<title>Comparison of " in start


def _differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    shared = [field for field in (settings[0] if settings else ()) if all(field in other for other in settings)]
    return [field for field in shared if any(other[field] != settings[0][field] for other in settings)]


def _tasks(runs: Mapping[str, Run]) -> list[Task]:
    tasks: dict[str, Task] = {}
    for name, run in runs.items():
        for key, found in tables.by_task(run.results).items():
            task = tasks.setdefault(key, Task(tables.title(key), {}, {}, {}))
            task.rows[name] = found
            task.data.setdefault(tables.data_of(run.results, key), []).append(name)
            for label, score in found.items():
                better = min if scores.lower_is_better(score.name) else max
                task.best[label] = better(score.value, task.best.get(label, score.value))
    # Scores on different data, or a single run's, have no best.
    return [task if len(task.data) == 1 < len(task.rows) else task._replace(best={}) for task in tasks.values()]


def _overview(names: Iterable[str], tasks: Sequence[Task]) -> Task:
    """The headline scores of all tasks in one table."""
    overview = Task("", {name: {} for name in names}, {}, {})
    for task in tasks:
        for name, found in task.rows.items():
            for score in (score for score in found.values() if scores.is_headline(score.name)):
                overview.rows[name][scores.label(score.name)] = score
                if score.label in task.best:
                    overview.best[scores.label(score.name)] = task.best[score.label]
    return overview


def _curves(runs: Mapping[str, Run]) -> list[Chart]:
    logged = {name: run.metrics for name, run in runs.items() if run.metrics}
    held_out = dict.fromkeys(name for run in runs.values() for name in run.results["scores"] if name.endswith("1"))
    found = []
    for metric in ("loss", *filter(scores.is_headline, held_out)):
        factor, unit = (1, "") if metric == "loss" else (100, "%")
        series = [
            dataclasses.replace(curve, colour=colour)
            for colour, (name, lines) in enumerate(logged.items())
            if (curve := curves.of_metric(lines, metric, name, factor))
        ]
        if series:
            found.append(Chart.of(scores.label(metric), series, "step", unit))
    return found
