"""`baseline`: a published model's scores on a run's held-out data, beside the run's own."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from input_pipeline.io import files
from lit_jax import formats
from lit_jax.evaluation.tasks.task_set import Tasks
from lit_jax.model import Model
from lit_jax.models.layers import Compute
from lit_jax.runtime import hosts
from lit_jax.training import best
from lit_jax.workdir import Workdir

log = logging.getLogger(__name__)


def score(name: str, tasks: Tasks, compute: Compute, workdir: Path) -> dict[str, Any]:
    """The model's name, scores and intervals. The workdir keeps them, so that a resumed run need not score again."""
    asked, path = {"model": name, "data": tasks.digests()}, Workdir(workdir).baseline
    record = files.read_json(path) if path.exists() else {}
    if not all(hosts.this().gather(asked.items() <= record.items())):
        log.info("Scoring the baseline, %s.", name)
        evaluation = tasks.evaluate(Model(formats.load_model(name), compute), None)
        record = asked | {"scores": evaluation.scores, "intervals": evaluation.intervals}
        if hosts.is_lead():
            files.write_json(path, record)
    return {key: record[key] for key in ("model", "scores", "intervals")}


def warnings(baseline: Mapping[str, Any] | None, scores: Mapping[str, float], best_score: str | None) -> list[str]:
    if baseline and (decline := best.decline(baseline["scores"], scores, best_score)):
        advice = "--config=auto finds the better of the two"
        return [f"{baseline['model']} is better as it is. From it to this model, {decline}. {advice}."]
    return []
