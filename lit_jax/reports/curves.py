"""The lines of metrics.jsonl as charts."""

from collections.abc import Mapping, Sequence
from typing import Any

from lit_jax.evaluation import scores
from lit_jax.reports import charts, tables
from lit_jax.reports.charts import Chart, Series

Lines = Sequence[Mapping[str, Any]]  # of metrics.jsonl

# A chart's title -> its metrics, with their names in its legend
_TRAINING = {
    "Loss": {"loss": "training batches", "chance_loss": "chance"},
    "Learning rate": {"learning_rate": ""},
    "Gradient norm": {"gradient_norm": ""},
    "Logit scale": {"scale": ""},
    "Spread of the embeddings": {"image_spread": "pictures", "text_spread": "captions"},
    "PSD's share of hard targets": {"alpha": ""},
    "Pairs a second": {"pairs_per_second": ""},
}


def of_metric(logged: Lines, metric: str, name: str, factor: float = 1.0) -> Series | None:
    """One metric's curve, or None if it has no values. Those that were not finite are null, and are skipped."""
    lines = [line for line in logged if line.get(metric) is not None]
    steps, values = [line["step"] for line in lines], [factor * line[metric] for line in lines]
    return charts.curve(name, steps, values, dashed=metric == "chance_loss") if lines else None


def training(logged: Lines) -> list[Chart]:
    sigmoid = any("bias" in line for line in logged)  # chance_loss is that of the softmax
    found = []
    for title, metrics in _TRAINING.items():
        shown = [(metric, name) for metric, name in metrics.items() if not (sigmoid and metric == "chance_loss")]
        if series := [curve for metric in shown if (curve := of_metric(logged, *metric))]:
            found.append(Chart.of(title, series, "step"))
    return found


def held_out(logged: Lines, names: Sequence[str]) -> list[Chart]:
    """A chart for each task that was scored more than once, and one for the held-out loss."""
    grouped: dict[tuple[str, str], list[Series]] = {}
    for name in filter(scores.is_headline, names):
        if sum(line.get(name) is not None for line in logged) > 1:
            share, label = scores.is_share(name), scores.label(name.rpartition("/")[2])
            if series := of_metric(logged, name, label, 100 if share else 1):
                key = (tables.title(tables.task_of(name)), "%") if share else ("Held-out loss", "")
                grouped.setdefault(key, []).append(series)
    return [Chart.of(title, series, "step", unit) for (title, unit), series in grouped.items()]
