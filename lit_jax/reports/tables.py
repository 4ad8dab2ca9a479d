"""The content of a results.json, arranged by task."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lit_jax.evaluation import scores

Results = Mapping[str, Any]

_COUNTS = ("pictures", "captions", "classes", "unreadable")


class Score(NamedTuple):
    name: str
    value: float
    interval: tuple[float, float] | None
    before: float | None
    baseline: float | None = None

    @property
    def label(self) -> str:
        return scores.label(self.name.rpartition("/")[2])

    @property
    def is_share(self) -> bool:
        return scores.is_share(self.name)

    def show(self, value: float | None) -> str:
        return "" if value is None else scores.show(self.name, value)


def by_task(results: Results) -> dict[str, dict[str, Score]]:
    """Task -> label -> score."""
    tasks: dict[str, dict[str, Score]] = {}
    intervals, before = results.get("intervals", {}), results.get("scores_before", {})
    baseline = results.get("baseline", {}).get("scores", {})
    for name, value in scores.informative(results["scores"], results.get("tasks", {})).items():
        score = Score(name, value, intervals.get(name), before.get(name), baseline.get(name))
        tasks.setdefault(task_of(name), {})[score.label] = score
    return tasks


def task_of(score: str) -> str:
    """The task that a score belongs to: its prefix or, for the user's own data, its kind."""
    part, _, measure = score.rpartition("/")
    if part or measure.startswith("least_aligned"):
        return part or "training pairs"
    return "retrieval" if "_to_" in measure or measure.endswith("loss") else "zero_shot"


def title(task: str) -> str:
    titles = {"retrieval": "Retrieval", "zero_shot": "Classification", "languages": "Retrieval, mean over languages"}
    return titles.get(task, task)


def data_of(results: Results, task: str) -> str:
    """Describes what a task was scored on: its source, split and counts."""
    record = results.get("tasks", {}).get(task, {})
    words = [str(record["source"])] if "source" in record else []
    words += [f"split: {record['split']}"] if record.get("split", "all") != "all" else []
    words += [f"{record[name]:,} {name}" for name in _COUNTS if isinstance(record.get(name), int) and record[name]]
    if templates := len(record.get("templates", ())):
        words.append(f"{templates} template{'s' * (templates > 1)}")
    return ", ".join(words)


def candidates(results: Results) -> list[list[str]]:
    """A header, and a row for each candidate that --config=auto ran."""

    def recall(row: Results, name: str) -> str:
        value, low, high = (scores.show(name, x) for x in (row["scores"][name], *row["intervals"][name]))
        return f"{value} ({low} to {high})"

    lines = [["candidate", *(f"{scores.label(name)}, %" for name in scores.RECALLS), "pairs", "time", "size", ""]]
    for name, row in results["candidates"].items():
        if "scores" in row:
            cost = f"{row['share']:.0%}", duration(row["seconds"]), f"{row['bytes'] / 1e6:,.0f} MB"
            verdict = "the winner" * (name == results["winner"])
            lines.append([name, *(recall(row, score) for score in scores.RECALLS), *cost, verdict])
    return lines


def notes_on_candidates(results: Results) -> list[str]:
    notes = [
        f"Not tried: {name}, as {row['skipped'].rstrip('.')}."
        for name, row in results["candidates"].items()
        if "skipped" in row
    ]
    notes.append("Recall is on the held-out groups, with 95% intervals. A later candidate wins only beyond chance.")
    if results["optimistic"]:
        notes.append(
            "The scores below are optimistic: the same pairs chose the winner. --config.data.eval names others."
        )
    return notes


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:,.1f} min"
