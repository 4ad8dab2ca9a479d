"""Which of two evaluations is the better."""

from collections.abc import Mapping

from input_pipeline.errors import InputError
from lit_jax.evaluation.scores import RECALLS, label, lower_is_better, show


def merit(scores: Mapping[str, float], best_score: str | None) -> float | None:
    """One number for an evaluation, of which more is better. None if there are no scores.

    It is the score named `best_score`, or else the mean of both R@1, or else the first score.
    """
    if not scores:
        return None
    names = _deciding(scores, best_score)
    return sum(-scores[name] if lower_is_better(name) else scores[name] for name in names) / len(names)


def decline(before: Mapping[str, float], after: Mapping[str, float], best_score: str | None) -> str | None:
    """How the merit has fallen, in words. None if it has not."""
    earlier, later = merit(before, best_score), merit(after, best_score)
    if earlier is None or later is None or later >= earlier:
        return None
    return ", and ".join(
        f"{label(name)} went from {show(name, before[name])} to {show(name, after[name])}"
        for name in _deciding(before, best_score)
    )


def _deciding(scores: Mapping[str, float], best_score: str | None) -> list[str]:
    if best_score is None:
        return RECALLS if RECALLS[0] in scores else [next(iter(scores))]
    if best_score not in scores:
        raise InputError(f"best_score={best_score} is none of this run's scores: {', '.join(scores)}.")
    return [best_score]
