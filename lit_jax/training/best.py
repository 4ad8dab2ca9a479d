"""Which of two evaluations is the better."""

import statistics
from collections.abc import Mapping

from input_pipeline.errors import InputError
from lit_jax.evaluation.scores import RECALLS, label, lower_is_better, show


def score(scores: Mapping[str, float], best_score: str | None) -> float | None:
    """Returns one number for an evaluation, of which more is better, or None if there are no scores.

    It is the score named `best_score`, or else the mean of both R@1, or else the first score. A loss is negated.
    """
    if not scores:
        return None
    values = []
    for name in deciding_names(scores, best_score):
        sign = -1 if lower_is_better(name) else 1
        values.append(sign * scores[name])
    return statistics.fmean(values)


def decline(before: Mapping[str, float], after: Mapping[str, float], best_score: str | None) -> str | None:
    """Says how the deciding score has fallen. Returns None if it has not."""
    earlier, later = score(before, best_score), score(after, best_score)
    if earlier is None or later is None or later >= earlier:
        return None
    return ", and ".join(
        f"{label(name)} went from {show(name, before[name])} to {show(name, after[name])}"
        for name in deciding_names(before, best_score)
        if before[name] != after[name]
    )


def deciding_names(scores: Mapping[str, float], best_score: str | None) -> list[str]:
    """Returns the names of the scores whose mean decides which evaluation is the better."""
    if best_score is not None:
        if best_score not in scores:
            raise InputError(f"best_score={best_score} is none of this run's scores: {', '.join(scores)}.")
        return [best_score]
    if RECALLS[0] in scores:
        return list(RECALLS)
    return [next(iter(scores))]
