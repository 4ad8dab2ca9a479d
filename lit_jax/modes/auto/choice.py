"""Which candidate wins: the one with the best expected mean recall, unless that may well be the published model."""

from collections.abc import Sequence

from lit_jax.evaluation import gains
from lit_jax.evaluation.intervals import Estimate
from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.scores import MEAN_RECALL
from lit_jax.modes.auto.methods import PUBLISHED
from lit_jax.modes.auto.validation import Candidate, mean_over_folds

MARGIN = 1.5  # standard errors of the gain


def score(candidate: Candidate) -> float:
    return _mean_recall(candidate).scores[MEAN_RECALL]


def gain(before: Candidate, after: Candidate) -> Estimate:
    """Returns the paired gain in mean recall, on the folds that both were scored on."""
    folds = min(len(before.evaluations), len(after.evaluations))
    return gains.between(_mean_recall(before, folds), _mean_recall(after, folds))[MEAN_RECALL]


def _mean_recall(candidate: Candidate, folds: int | None = None) -> Evaluation:
    return mean_over_folds([each.only(MEAN_RECALL, called=MEAN_RECALL) for each in candidate.evaluations[:folds]])


def best(candidates: Sequence[Candidate]) -> Candidate:
    """Returns the candidate that scores highest. Of equal ones, the first and simplest wins."""
    leader = candidates[0]
    for candidate in candidates[1:]:
        if gain(leader, candidate).value > 0:
            leader = candidate
    return leader


def baseline(candidates: Sequence[Candidate]) -> Candidate | None:
    """Returns the best published model as it is, which is the one to beat."""
    published = [candidate for candidate in candidates if candidate.name.startswith(PUBLISHED)]
    return best(published) if published else None


def winner(candidates: Sequence[Candidate]) -> Candidate:
    """Returns the best of the candidates that lead the baseline by a margin, or else the baseline.

    Of a dozen candidates that are no better than the baseline, the best is nearly always ahead by luck. The margin
    keeps most of those out, and costs little where the gain is real.
    """
    published = baseline(candidates)
    if published is None:
        return best(candidates)
    ahead = [candidate for candidate in candidates if _is_ahead(gain(published, candidate))]
    return best(ahead) if ahead else published


def _is_ahead(gain: Estimate) -> bool:
    standard_error = (gain.value - gain.low) / 2
    return gain.value > MARGIN * standard_error
