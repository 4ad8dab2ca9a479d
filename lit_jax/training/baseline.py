"""`baseline`: a published model's scores on a run's held-out data, beside the run's own."""

import logging

from input_pipeline.io import files
from lit_jax import formats
from lit_jax.evaluation import gains
from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.tasks.task_set import Tasks
from lit_jax.model import Model
from lit_jax.models.layers import Compute
from lit_jax.runtime import hosts
from lit_jax.workdir import Workdir

log = logging.getLogger(__name__)


def evaluate(name: str, tasks: Tasks, protocol: str, compute: Compute, workdir: Workdir) -> Evaluation:
    """Scores the model of this name. The workdir keeps the result, so that a resumed run need not score it again."""
    asked = {"model": name, "data": tasks.digests(), "protocol": protocol, "caveats": list(tasks.caveats)}
    recorded = {}
    if workdir.baseline.exists() and workdir.outcomes_baseline.exists():
        recorded = files.read_json(workdir.baseline)
    is_recorded = all(recorded.get(key) == value for key, value in asked.items())
    if all(hosts.this().gather(is_recorded)):
        return gains.read(workdir.outcomes_baseline)

    log.info("Scoring the baseline, %s.", name)
    evaluation = tasks.evaluate(Model(formats.load_model(name), compute))
    if hosts.is_lead():
        workdir.baseline.unlink(missing_ok=True)  # first, or a kill could leave it beside other outcomes
        gains.write(workdir.outcomes_baseline, evaluation)
        files.write_json(workdir.baseline, asked | {"scores": evaluation.scores, "intervals": evaluation.intervals})
    return evaluation
