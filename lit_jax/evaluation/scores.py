"""How to read and show a score. Its name is `measure`, or `part/measure` for a named task or a language."""

import re
from collections.abc import Mapping
from typing import Any

RECALLS = ["text_to_image_r1", "image_to_text_r1"]  # the scores that models are compared by
_WORDS = (("hub_", "hub-"), ("zero_shot", "zero-shot"), ("_top", " top-"), ("auroc", "AUROC"), ("_", " "))
_DETAILS = ("_mean_rank", "_median_rank", "_mean_per_class")


def lower_is_better(name: str) -> bool:
    return name.endswith(("_rank", "loss"))


def is_share(name: str) -> bool:
    """True if the score runs from 0 to 1, and so is shown in percent."""
    return not lower_is_better(name)


def is_headline(name: str) -> bool:
    """True if the score belongs in a short table."""
    if name.startswith("language_"):
        return False
    is_extra = "/" in name or name.startswith("hub_corrected_")
    return not name.endswith((*_DETAILS, "_r5", "_r10", "_top5") if is_extra else _DETAILS)


def informative(scores: Mapping[str, Any], tasks: Mapping[str, Any]) -> dict[str, Any]:
    """The scores to show: all but top-5 among five classes or fewer. `tasks` is as in results.json."""
    few = [task for task, record in tasks.items() if record.get("classes", 6) <= 5]
    perfect = {"zero_shot_top5" if task == "zero_shot" else f"{task}/zero_shot_top5" for task in few}
    return {name: value for name, value in scores.items() if name not in perfect}


def label(name: str) -> str:
    """`text_to_image_r1` -> `text to image R@1`."""
    part, _, measure = name.rpartition("/")
    measure = re.sub(r"_r(\d+)$", r" R@\1", measure)
    measure = re.sub(r"few_shot_(\d+)", r"\1-shot", measure)
    for word, shown in _WORDS:
        measure = measure.replace(word, shown)
    return f"{part}: {measure}" if part else measure


def show(name: str, value: float) -> str:
    return f"{100 * value:.1f}" if is_share(name) else f"{value:.{3 if name.endswith('loss') else 1}f}"
