"""Lists the training pairs that a finished model fits worst, which are often wrong ones."""

from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float

from input_pipeline.host import Host
from input_pipeline.io import files
from lit_jax.evaluation import alignment, metrics
from lit_jax.evaluation.results import Evaluation
from lit_jax.features import Sides
from lit_jax.model import Model
from lit_jax.runtime import hosts, progress
from lit_jax.training.data import Data


def write(
    path: Path, model: Model, features: Sides, data: Data, count: int, evaluation: Evaluation
) -> dict[str, float]:
    """Writes the `count` pairs that fit worst, and adds the first few to `evaluation` for the report.

    Returns:
        How well a low cosine finds the captions that data.shuffled_captions made wrong, if it made any.
    """
    pairs, host = data.train, data.training.host
    work = data.training.work(alignment.PAIRS_AT_ONCE)
    cosines = np.full(len(pairs), np.nan, np.float32)  # which the pairs of other hosts keep
    with progress.bar("Scoring pairs", sum(map(len, work)), "pairs") as bar:
        for rows in work:
            cosines[rows] = alignment.cosines(model, features, pairs, rows)
            bar.update(len(rows))

    title = "training pairs" if host.count == 1 else "training pairs of the first host"
    evaluation.least_aligned[title] = alignment.least_aligned(pairs, cosines)

    worst_here = []
    for pair in alignment.least_aligned(pairs, cosines, count).pairs:
        worst_here.append((pairs.pictures.name(pair.image), pair.caption, round(pair.cosine, 4)))
    worst = [line for lines in host.gather(worst_here) for line in lines]
    worst.sort(key=lambda line: line[2])
    if hosts.is_lead():
        files.write_csv(path, [("filepath", "caption", "cosine"), *worst[:count]])

    if data.shuffled is None:
        return {}
    return _finding_wrong_captions(cosines, data.shuffled, host)


def _finding_wrong_captions(
    cosines: Float[np.ndarray, " pairs"], wrong: Bool[np.ndarray, " pairs"], host: Host
) -> dict[str, float]:
    known = np.isfinite(cosines)
    all_cosines = np.concatenate(host.gather(cosines[known].tolist()))
    all_wrong = np.concatenate(host.gather(wrong[known].tolist())).astype(bool)
    if all_wrong.all() or not all_wrong.any():
        return {}
    return {"least_aligned_auroc": metrics.auroc(-all_cosines, all_wrong)}
