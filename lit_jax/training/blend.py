"""WiSE-FT (Wortsman et al., 2022): a blend of the trained and the starting weights, which forgets less."""

import logging
from collections.abc import Callable, Sequence

from lit_jax.evaluation.results import Evaluation
from lit_jax.models.two_tower import Weights
from lit_jax.training import best
from lit_jax.training.loop import Outcome

log = logging.getLogger(__name__)


def between(start: Weights, end: Weights, share: float) -> Weights:
    return {name: (1 - share) * start[name] + share * weight for name, weight in end.items()}


def choose(
    outcome: Outcome,
    start: Weights,
    shares: Sequence[float],
    evaluate: Callable[[Weights, bool], Evaluation],
    best_score: str | None,
) -> tuple[Outcome, float]:
    """The outcome with the best of the blends, and its share of the trained weights. The smaller share wins a tie."""
    known = {0.0: outcome.scores_before, 1.0: outcome.evaluation.scores}

    def merit(share: float) -> float:
        scores = known.get(share) or evaluate(between(start, outcome.weights, share), False).scores
        return best.merit(scores, best_score) or 0.0

    share = max(sorted(shares), key=merit) if len(shares) > 1 else shares[0]
    log.info("The model is a blend: %.0f%% of the way from the starting weights to the trained ones.", 100 * share)
    if share == 1:
        return outcome, share
    weights = between(start, outcome.weights, share)
    evaluation = evaluate(weights, True)
    decline = best.decline(outcome.scores_before, evaluation.scores, best_score)
    return outcome._replace(weights=weights, evaluation=evaluation, decline=decline), share
