"""report.html: what one model scored, how it trained, and examples of what it gets right and wrong."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lit_jax import config as configs
from lit_jax.config import Config
from lit_jax.evaluation.results import Evaluation, Histograms
from lit_jax.reports import charts, curves, render, tables
from lit_jax.reports.charts import Chart


def write(
    workdir: Path,
    results: tables.Results,
    evaluation: Evaluation,
    settings: Mapping[str, Any] = {},
    metrics: curves.Lines = (),
) -> None:
    """Writes the page from the content of results.json and, of a training run, its config and metrics.jsonl."""
    settings, defaults = configs.flatten(settings), configs.flatten(Config())
    tasks = tables.by_task(results)
    languages = {task.removeprefix("language_"): tasks.pop(task) for task in [*tasks] if task.startswith("language_")}
    names = [score.name for task in tasks.values() for score in task.values()]
    render.write(
        workdir / "report.html",
        "report.html",
        name=results.get("model", workdir),
        warnings=results.get("warnings", ()),
        facts=_facts(results, settings),
        settings={name: value for name, value in settings.items() if value != defaults.get(name)},
        tasks=[(task, tables.data_of(results, task), list(scores.values())) for task, scores in tasks.items()],
        languages=languages,
        baseline=results.get("baseline", {}).get("model"),
        candidates="candidates" in results and (tables.candidates(results), tables.notes_on_candidates(results)),
        curves=curves.training(metrics) + curves.held_out(metrics, names),
        similarities=[_histograms(task, counts) for task, counts in evaluation.similarities.items()],
        confusions={task: found for task, found in evaluation.confusions.items() if found.pairs},
        galleries=evaluation.galleries,
        least_aligned=evaluation.least_aligned,
        title_of=tables.title,
    )


def _facts(results: tables.Results, settings: Mapping[str, Any]) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if settings:
        facts |= {"trained on": settings["data.train"], "from": settings["init"]}
        for side, letter in zip(("image", "text"), settings["locking"], strict=True):
            start = (letter == "u" and settings[f"{side}.variant"]) or settings[f"{side}.init"]
            facts[f"{side} tower"] = None if settings["init"] else start
        facts |= {"locking": settings["locking"], "loss": settings["loss.name"], "batch": settings["batch_size"]}
    facts |= {"steps": results.get("step"), "skipped steps": results.get("skipped_steps")}
    facts["unreadable images"] = sum(results.get("unreadable_pictures", {}).values())
    return {name: f"{value:,}" if isinstance(value, int) else value for name, value in facts.items() if value}


def _histograms(task: str, counts: Histograms) -> Chart:
    """Draws each histogram as shares of its own total, since negatives far outnumber positives."""
    kinds = {"positive": np.array(counts.positive), "negative": np.array(counts.negative)}
    series = [charts.outline(name, 100 * n / max(1, n.sum()), np.array(counts.edges)) for name, n in kinds.items()]
    return Chart.of(tables.title(task), series, "cosine", "% of its kind")
