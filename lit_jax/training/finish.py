"""What a run writes once it has trained: the model, the least-aligned pairs, the report and results.json."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.embeddings.store import Store
from input_pipeline.io import files
from lit_jax.config import Config
from lit_jax.evaluation import alignment, metrics
from lit_jax.evaluation.results import Evaluation
from lit_jax.formats import model_folder
from lit_jax.inference import Model
from lit_jax.reports import report
from lit_jax.runtime import hosts
from lit_jax.training import metrics_writer
from lit_jax.training.data import Data
from lit_jax.training.workdir import last_saved

log = logging.getLogger(__name__)

Results = dict[str, Any]


def write(
    config: Config,
    workdir: Path,
    model: Model,
    step: int,
    evaluation: Evaluation,
    data: Data,
    store: Store | None,
    saw_all: bool,
) -> Results:
    """`step` is the model's: the last, or the best."""
    scores = evaluation.scores
    if hosts.is_lead():
        facts = {"config": dataclasses.asdict(config), "scores": scores, "step": step}
        model_folder.write(model.bundle, workdir / "model", facts)
    if count := (1000 * saw_all if config.least_aligned is None else config.least_aligned):
        cosine = alignment.cosines(model, store, data.train)
        if hosts.is_lead():
            alignment.write_least_aligned(workdir / "least_aligned.csv", data.train, cosine, count)
        evaluation.least_aligned["training pairs"] = alignment.least_aligned(data.train, cosine)
        known = np.isfinite(cosine)
        if data.shuffled is not None and 0 < data.shuffled[known].mean() < 1:
            scores = scores | {"least_aligned_auroc": metrics.auroc(-cosine[known], data.shuffled[known])}

    hosts.wait_for_all_hosts("journal")
    lines = metrics_writer.read(workdir)
    first, last = (lines[0], lines[-1]) if lines else ({}, {})  # a run may have been ended before its first line
    results = {
        "format_version": 1,
        "step": last_saved(workdir),
        **{name: last.get(name) for name in ("loss", "skipped_steps")},
        "model_step": step,
        "precision": str(model.compute.dtype),
        **evaluation.record(),
        "scores": scores,
        "scores_before": {name: first[name] for name in scores if name in first and first["step"] == 0},
        "searches": data.tasks.search(model, store, config.searches),
        "unreadable_pictures": count_unreadable(data),
    }
    if hosts.is_lead():
        report.write(workdir, results, evaluation, config, lines)
        files.write_json(workdir / "results.json", results)  # last: it marks the run as finished
    hosts.wait_for_all_hosts("finished")
    return results


def count_unreadable(data: Data) -> dict[str, int]:
    counts = {}
    for images, _ in data.images():
        if count := len(hosts.union_over_hosts(images.unreadable.reasons)):
            counts[images.unreadable.source] = count
            log.warning(
                "%s: %d of %d pictures were unreadable and left out.", images.unreadable.source, count, len(images)
            )
    return counts
