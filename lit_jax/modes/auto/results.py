"""What the search tells its user: each candidate's score, the gain over the published model, and what would help."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from lit_jax.evaluation import gains, scores
from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.scores import MEAN_RECALL, RECALLS
from lit_jax.modes.auto import choice
from lit_jax.modes.auto.validation import Candidate
from lit_jax.workdir import Results

OPTIMISTIC = (
    "These scores are from cross-validation: each pair was scored by a model that had not trained on it. They are a "
    "little optimistic, since they also chose the winner. --config.data.eval names other pairs to score."
)
SPARE = 1.25  # the minutes to advise, over those that the pace suggests

Row = dict[str, Any]


def rows(candidates: Sequence[Candidate], winner: Candidate, fractions: Mapping[str, float]) -> dict[str, Row]:
    """Returns a row for each name, of its best candidate. `fractions` of the pairs are by the method's name."""
    published = choice.baseline(candidates)
    table = {}
    for name in dict.fromkeys(candidate.name for candidate in candidates):
        shown = winner
        if name != winner.name:
            shown = choice.best([candidate for candidate in candidates if candidate.name == name])
        evaluation = shown.evaluation()
        table[name] = {
            "scores": {score: evaluation.scores[score] for score in (MEAN_RECALL, *RECALLS)},
            "intervals": {score: evaluation.intervals[score] for score in (MEAN_RECALL, *RECALLS)},
            "folds": len(shown.evaluations),
            "share": fractions[shown.method.name],
            "seconds": shown.seconds,
        }
        if published is not None and shown is not published:
            table[name]["gain"] = list(choice.gain(published, shown))
    return table


def cross_validated(winner: Candidate, folds: int) -> Evaluation:
    """Returns the winner's mean scores over the first so many folds, with the first fold's examples."""
    mean = winner.evaluation(folds)
    first = winner.first_fit.evaluate(winner.config, full=True)
    task = first.tasks["retrieval"] | {"split": f"the mean of {folds} cross-validation folds, of which the first has"}
    if folds == 1:
        task["split"] = "held out while the winner was chosen"
    return dataclasses.replace(
        first, estimates=mean.estimates, outcomes=mean.outcomes, tasks={"retrieval": task}, ranks={}
    )


def against(name: str, published: Evaluation, ours: Evaluation, results: Results) -> Results:
    """Returns the entries that compare our model with the published one.

    Where the user has named another `baseline`, the published model takes the place of the scores before training.
    """
    gain = gains.record(gains.between(published, ours))
    if "baseline" in results:
        by_reference = {"baseline": results["gains"]["baseline"], "before": gain}
        return {"scores_before": published.scores, "gains": by_reference, "gain": by_reference["baseline"]}
    baseline = {"model": name, "scores": published.scores, "intervals": published.intervals}
    return {"baseline": baseline, "gains": {"baseline": gain}, "gain": gain}


def verdict(results: Results, published: Candidate | None, winner: Candidate) -> str:
    """Returns a sentence on what was gained."""
    if published is None:
        return f"The winner is {winner.name}. There was no published model to compare it with."
    model = published.config.init
    if winner is published:
        return (
            f"Nothing was gained: no candidate was clearly better than {model}, so the result is that model, unchanged."
        )
    reference = "before" if results["scores_before"] else "baseline"
    value, low, high = results["gains"][reference].get(MEAN_RECALL) or choice.gain(published, winner)
    points = [scores.show_gain(MEAN_RECALL, number) for number in (value, low, high)]
    where = "In cross-validation" if results["optimistic"] else "On the held-out pairs"
    sentence = "{}, the gain in mean recall over {} is {} points ({} to {}).".format(where, model, *points)
    if high < 0:
        return (
            f"{sentence} The winner did better on the training pairs, so the test data is of another kind. On such "
            f"data, use {model}."
        )
    if low <= 0:
        return f"{sentence} That could be chance, so nothing was clearly gained."
    return sentence


def advice(minutes: float, fraction: float, missing_seconds: float, has_gained: bool, images: int) -> list[str]:
    """Returns sentences on what would give a better model.

    Args:
        minutes: The search's budget.
        fraction: Of the pairs, that were embedded.
        missing_seconds: What embedding the others would have taken, or else trying the quickest method left out.
        has_gained: Whether the winner is ahead of the published model beyond chance.
        images: How many there are to train on.
    """
    if missing_seconds:
        enough = math.ceil(minutes + SPARE * missing_seconds / 60)
        more = f"try --config.auto.minutes={enough}. With the same --workdir, nothing is embedded twice."
        if fraction < 1:
            return [f"There was time to embed only {fraction:.0%} of the pairs. For all of them, {more}"]
        return [f"There was no time to try every method that might win. To try the next one, {more}"]
    if has_gained:
        return []
    return [
        f"More time would not help. More pairs might: a gain is hard to learn, or to see, with {images:,} images. "
        "So might captions that say more about each image, or a model of your domain in --config.auto.published."
    ]
