"""What a run writes once it has trained: the model, the least-aligned pairs, the report and results.json."""

import itertools
import logging
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.embeddings.store import Store
from input_pipeline.io import files
from lit_jax.evaluation import alignment, metrics
from lit_jax.evaluation.results import Evaluation
from lit_jax.formats import model_card, model_folder
from lit_jax.model import Model
from lit_jax.reports import report
from lit_jax.runtime import hosts
from lit_jax.training import baseline
from lit_jax.training.data import Data
from lit_jax.training.loop import Outcome
from lit_jax.workdir import Workdir

log = logging.getLogger(__name__)

Results = dict[str, Any]


def list_least_aligned(
    path: Path, model: Model, data: Data, store: Store | None, count: int, evaluation: Evaluation
) -> dict[str, float]:
    """Writes the `count` training pairs that fit worst, and adds the first few to `evaluation` for the report.

    Returns:
        How well a low cosine finds the captions that data.shuffled_captions made wrong, if it made any.
    """
    lanes, shared = data.lanes, data.lanes.count == 1
    rows: list[Any] = []
    for lane, pairs in zip(lanes.mine, data.by_lane, strict=True):
        if shared or lane.hosts[0] == lanes.host.index:  # the hosts share the work only on a single lane
            cosine = alignment.cosines(model, store, pairs, shared)
            rows = _worst(count, rows, alignment.as_rows(alignment.least_aligned(pairs, cosine, count)))
            if not lane.number:
                title = "training pairs" if shared else "training pairs of the first lane"
                evaluation.least_aligned[title] = alignment.least_aligned(pairs, cosine)
    rows = rows if shared else _worst(count, *lanes.host.gather(rows))
    if hosts.is_lead():
        files.write_csv(path, [("filepath", "caption", "cosine"), *rows])
    if data.shuffled is None:
        return {}
    known = np.isfinite(cosine)
    if not 0 < data.shuffled[known].mean() < 1:
        return {}
    return {"least_aligned_auroc": metrics.auroc(-cosine[known], data.shuffled[known])}


def _worst(count: int, *lists: list[Any]) -> list[Any]:
    return sorted(itertools.chain(*lists), key=lambda row: row[2])[:count]


def write(workdir: Path, model: Model, outcome: Outcome, more: Results, config: dict[str, Any]) -> Results:
    """Writes the model, the report and results.json, and returns what that holds.

    Args:
        workdir: the run's.
        model: the model of `outcome`.
        outcome: of the training loop.
        more: further entries for results.json.
        config: the run's settings by section, for the model card and the report.
    """
    hosts.wait_for_all_hosts("metrics written")
    lines = Workdir(workdir).read_metrics()
    last = next((line for line in lines if line["step"] == outcome.step), {})
    warning = f"The run ended worse than it began: {outcome.decline}."
    if outcome.model_step != outcome.step:
        warning += f" The model is that of step {outcome.model_step}, the best."
    behind = baseline.warnings(more.get("baseline"), outcome.evaluation.scores, config["best_score"])
    results = {
        "format_version": 1,
        "step": outcome.step,
        **{name: last.get(name) for name in ("loss", "skipped_steps")},
        "model_step": outcome.model_step,
        "precision": str(model.compute.dtype),
        **outcome.evaluation.record(),
        "scores_before": outcome.before.scores,
        "worse_than_start": bool(outcome.decline),
        "warnings": [warning] * bool(outcome.decline) + behind,
        **more,
    }
    if hosts.is_lead():
        model_folder.write(model.bundle, Workdir(workdir).model, model_card.facts_of(config, results))
        if ranks := outcome.evaluation.ranks.get("retrieval"):
            files.write_csv(Workdir(workdir).ranks, [("row", "group", "rank"), *ranks])
        report.write(workdir, results, outcome.evaluation, config, lines)
        Workdir(workdir).write_results(results)  # last: it marks the run as finished
    hosts.wait_for_all_hosts("finished")
    return results


def count_unreadable(data: Data) -> dict[str, int]:
    """How many images of each source could not be read, on any host. Logs a warning for each such source."""
    lanes = data.lanes
    found: list[tuple[Any, ...]] = []  # a source's images, how many were unreadable, and of how many
    sources = [images for images, _ in data.images()]
    if lanes.count > 1:
        own, sources = sources[: len(lanes.mine)], sources[len(lanes.mine) :]
        by_lane = lanes.gather([(len(images.unreadable.reasons), len(images)) for images in own])
        found.append((own[0], *map(sum, zip(*by_lane, strict=True))))
    found += [(images, len(hosts.union_over_hosts(images.unreadable.reasons)), len(images)) for images in sources]
    for images, count, total in found:
        if count:
            log.warning("%s: %d of %d images were unreadable and left out.", images.unreadable.source, count, total)
    return {images.unreadable.source: count for images, count, _ in found if count}
