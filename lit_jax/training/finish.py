"""What a run writes once it has trained: the model, the least-aligned pairs, the report and results.json."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.embeddings.store import Store
from input_pipeline.io import files
from lit_jax.evaluation import alignment, metrics
from lit_jax.evaluation.results import Evaluation
from lit_jax.formats import model_folder
from lit_jax.inference import Model
from lit_jax.reports import report
from lit_jax.runtime import hosts
from lit_jax.training import metrics_writer
from lit_jax.training.data import Data
from lit_jax.training.loop import Outcome

log = logging.getLogger(__name__)

Results = dict[str, Any]


def list_least_aligned(
    path: Path, model: Model, data: Data, store: Store | None, count: int, evaluation: Evaluation
) -> dict[str, float]:
    """Writes the `count` training pairs that fit worst, and adds the first few to `evaluation` for the report.

    Returns:
        How well a low cosine finds the captions that data.shuffled_captions made wrong, if it made any.
    """
    cosine = alignment.cosines(model, store, data.train)
    if hosts.is_lead():
        alignment.write_least_aligned(path, data.train, cosine, count)
    evaluation.least_aligned["training pairs"] = alignment.least_aligned(data.train, cosine)
    known = np.isfinite(cosine)
    if data.shuffled is None or not 0 < data.shuffled[known].mean() < 1:
        return {}
    return {"least_aligned_auroc": metrics.auroc(-cosine[known], data.shuffled[known])}


def write(
    workdir: Path, model: Model, outcome: Outcome, more: Results, config: dict[str, Any], flat_config: Mapping[str, Any]
) -> Results:
    """Writes the model, the report and results.json, and returns what that holds.

    Args:
        workdir: the run's.
        model: the model of `outcome`.
        outcome: of the training loop.
        more: further entries for results.json.
        config: the run's settings by section, for the model card.
        flat_config: the same by dotted name, for the report.
    """
    hosts.wait_for_all_hosts("metrics written")
    lines = metrics_writer.read(workdir)
    last = next((line for line in lines if line["step"] == outcome.step), {})
    warning = f"The run ended worse than it began: {outcome.decline}."
    if outcome.model_step != outcome.step:
        warning += f" The model is that of step {outcome.model_step}, the best."
    results = {
        "format_version": 1,
        "step": outcome.step,
        **{name: last.get(name) for name in ("loss", "skipped_steps")},
        "model_step": outcome.model_step,
        "precision": str(model.compute.dtype),
        **outcome.evaluation.record(),
        "scores_before": outcome.scores_before,
        "worse_than_start": bool(outcome.decline),
        "warnings": [warning] if outcome.decline else [],
        **more,
    }
    if hosts.is_lead():
        facts = {"config": config, "scores": outcome.evaluation.scores, "step": outcome.model_step}
        model_folder.write(model.bundle, workdir / "model", facts)
        report.write(workdir, results, outcome.evaluation, flat_config, lines)
        files.write_json(workdir / "results.json", results)  # last: it marks the run as finished
    hosts.wait_for_all_hosts("finished")
    return results


def count_unreadable(data: Data) -> dict[str, int]:
    """How many images of each source could not be read, on any host. Logs a warning for each such source."""
    counts = {}
    for images, _ in data.images():
        if count := len(hosts.union_over_hosts(images.unreadable.reasons)):
            counts[images.unreadable.source] = count
            log.warning(
                "%s: %d of %d images were unreadable and left out.", images.unreadable.source, count, len(images)
            )
    return counts
