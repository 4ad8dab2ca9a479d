"""How to read and show a score. Its name is `measure`, or `part/measure` for a named task or a language."""

import re
from collections.abc import Mapping
from typing import Any

RECALLS = ["text_to_image_r1", "image_to_text_r1"]  # the scores that models are compared by
MEAN_RECALL = "mean_recall"  # of R@1, R@5 and R@10, both ways

_DETAILS = ("_mean_rank", "_median_rank", "_mrr", "_mean_per_class", "precision_at_5")
_SPELLINGS = (
    (r"_r(\d+)$", r" R@\1"),
    (r"few_shot_(\d+)", r"\1-shot"),
    ("hub_", "hub-"),
    ("zero_shot", "zero-shot"),
    ("_top", " top-"),
    ("_at_", "@"),
    ("auroc", "AUROC"),
    ("ndcg", "nDCG"),
    ("mrr", "MRR"),
    ("_map$", " mAP"),
    ("_", " "),
)


def lower_is_better(name: str) -> bool:
    return name.endswith(("_rank", "loss"))


def is_fraction(name: str) -> bool:
    """True if the score runs from 0 to 1, and so is shown in percent."""
    return not lower_is_better(name)


def is_headline(name: str) -> bool:
    """True if the score belongs in a short table."""
    if name.startswith("language_") or name.endswith(_DETAILS):
        return False
    if "/" in name or name.startswith("hub_corrected_"):
        return not name.endswith(("_r5", "_r10", "_top5"))
    return True


def informative(scores: Mapping[str, Any], tasks: Mapping[str, Any]) -> dict[str, Any]:
    """The scores to show: all but top-5 among five classes or fewer. `tasks` is as in results.json."""
    always_perfect = set()
    for task, record in tasks.items():
        if "classes" in record and record["classes"] <= 5:
            always_perfect.add("zero_shot_top5" if task == "zero_shot" else f"{task}/zero_shot_top5")
    return {name: value for name, value in scores.items() if name not in always_perfect}


def label(name: str) -> str:
    """Spells a name for readers: `text_to_image_r1` becomes `text to image R@1`."""
    part, _, measure = name.rpartition("/")
    for pattern, spelling in _SPELLINGS:
        measure = re.sub(pattern, spelling, measure)
    return f"{part}: {measure}" if part else measure


def show(name: str, value: float) -> str:
    """Writes a score's value, a fraction in percent."""
    return _write(name, value, sign="")


def show_gain(name: str, gain: float) -> str:
    """Writes a change of a score with its sign, that of a fraction in percentage points."""
    return _write(name, gain, sign="+z")


def _write(name: str, value: float, sign: str) -> str:
    if is_fraction(name):
        return f"{100 * value:{sign}.1f}"
    if name.endswith("loss"):
        return f"{value:{sign}.3f}"
    return f"{value:{sign}.1f}"
