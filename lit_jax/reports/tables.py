"""The content of a results.json, arranged by task."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lit_jax.evaluation import scores

Results = Mapping[str, Any]

REFERENCES = ("baseline", "teacher", "before")  # what a run's model is compared with

_COUNTS = {  # a task's key in results.json, and the word for it
    "pictures": "images",
    "source_sentences": "source sentences",
    "captions": "captions",
    "queries": "queries",
    "classes": "classes",
    "unreadable": "unreadable",
}
_TITLES = {
    "retrieval": "Retrieval",
    "queries": "Queries",
    "agreement": "Agreement with the teacher, on new texts",
    "zero_shot": "Classification",
    "languages": "Retrieval, mean over languages",
}
_CANDIDATES = {  # what each of auto's candidates is, by its name in results.json
    "published model": "the starting model as it is, which is your own if you gave init",
    "centred embeddings": "the starting model, with the mean of your data subtracted from its embeddings",
    "linear fit": "the centred embeddings, mixed with a projection that is fitted in closed form (CCA)",
    "trained heads": "the starting model's locked towers, with a small trained layer after each",
    "published image tower + new text tower": "the published image tower, joined to another text tower in closed form",
    "separate towers, linear fit": "two separately pretrained towers, locked, and joined in closed form (CCA)",
    "separate towers, trained heads": "two separately pretrained towers, locked, and joined by trained heads",
    "trained text model (LiT)": "a locked image tower, and a separately pretrained text tower that trains",
    "fine-tuning (LoRA)": "trained heads, and low-rank updates inside the starting model",
}


class Score(NamedTuple):
    name: str
    value: float
    interval: tuple[float, float] | None
    earlier: Mapping[str, float]  # its value for each of REFERENCES that has one
    gains: Mapping[str, Sequence[float]]  # the paired gain over each, and the ends of its interval

    @property
    def label(self) -> str:
        return scores.label(self.name.rpartition("/")[2])

    @property
    def is_fraction(self) -> bool:
        return scores.is_fraction(self.name)

    def show(self, value: float | None) -> str:
        return "" if value is None else scores.show(self.name, value)

    def show_gain(self, gain: float) -> str:
        return scores.show_gain(self.name, gain)


def without_equal_baseline(results: Results) -> Results:
    """Leaves out the baseline if it is the model itself, as when auto keeps the published model."""
    if "baseline" not in results or results["baseline"]["scores"] != results["scores"]:
        return results
    rest = {key: value for key, value in results.items() if key != "baseline"}
    rest["gains"] = {name: gain for name, gain in results.get("gains", {}).items() if name != "baseline"}
    return rest


def by_task(results: Results) -> dict[str, dict[str, Score]]:
    """The scores of each task, by their labels."""
    earlier = {
        "baseline": results.get("baseline", {}).get("scores", {}),
        "teacher": results.get("scores_teacher", {}),
        "before": results.get("scores_before", {}),
    }
    intervals, gains = results.get("intervals", {}), results.get("gains", {})
    tasks: dict[str, dict[str, Score]] = {}
    for name, value in scores.informative(results["scores"], results.get("tasks", {})).items():
        score = Score(name, value, intervals.get(name), _of_score(name, earlier), _of_score(name, gains))
        tasks.setdefault(task_of(name), {})[score.label] = score
    return tasks


def _of_score(name: str, by_reference: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {reference: by_score[name] for reference, by_score in by_reference.items() if name in by_score}


def task_of(score: str) -> str:
    """The task that a score belongs to: its prefix or, for the user's own data, its kind."""
    prefix, _, measure = score.rpartition("/")
    if prefix:
        return prefix
    if measure.startswith("least_aligned"):
        return "training pairs"
    if measure.startswith(("ndcg", "mrr", "precision")):
        return "queries"
    if "_to_" in measure or measure.endswith(("loss", scores.MEAN_RECALL)):
        return "retrieval"
    return "zero_shot"


def title(task: str) -> str:
    return _TITLES.get(task, task)


def data_of(results: Results, task: str) -> str:
    """Describes what a task was scored on: its source, split, counts and protocol."""
    if task == "languages" or task.startswith("language_"):
        task = "retrieval"  # of whose pairs these are parts
    record = results.get("tasks", {}).get(task, {})
    words = []
    if "source" in record:
        words.append(str(record["source"]))
    if record.get("gallery") not in (None, record.get("source")):
        words.append(f"gallery: {record['gallery']}")
    if record.get("split", "all") != "all":
        words.append(f"split: {record['split']}")
    for key, word in _COUNTS.items():
        if isinstance(record.get(key), int) and record[key]:
            words.append(f"{record[key]:,} {word}")
    if templates := len(record.get("templates", ())):
        words.append("1 template" if templates == 1 else f"{templates} templates")
    if record.get("kind") == "retrieval" and record.get("protocol") != "relevant":  # version 0.1 had no other
        words.append("by the papers' protocol")
    return ", ".join(words)


def candidates(results: Results) -> list[list[str]]:
    """A header, and a row for each candidate that --config=auto scored. Version 0.1 recorded no mean recall or gain."""
    rows = {name: row for name, row in results["candidates"].items() if "scores" in row}
    shown = list(rows[results["winner"]]["scores"])
    lines = [["candidate", *map(_short_label, shown), "gain (95% interval)", "folds", "pairs used", "time", ""]]
    for name, row in rows.items():
        values = [scores.show(score, row["scores"][score]) for score in shown]
        gain = ""
        if "gain" in row:
            gain = "{} ({} to {})".format(*(scores.show_gain(scores.MEAN_RECALL, number) for number in row["gain"]))
        cost = [str(row.get("folds", 1)), f"{row['share']:.0%}", duration(row["seconds"])]
        verdict = "the winner" if name == results["winner"] else ""
        lines.append([name, *values, gain, *cost, verdict])
    filled = [column for column in zip(*lines, strict=True) if any(column[1:])]
    return [list(line) for line in zip(*filled, strict=True)]


def _short_label(score: str) -> str:
    """Spells the two directions as LiT's tables do, so that a row fits a terminal."""
    return scores.label(score).replace("text to image", "T->I").replace("image to text", "I->T")


def notes_on_candidates(results: Results) -> list[str]:
    """Says how to read the table of candidates, what each one is, and why any has no score."""
    rows = results["candidates"]
    notes = [
        "Each candidate is scored, in percent, on training pairs that were held out from it (cross-validation). These "
        "scores choose the winner, and do not compare with those on other data. Candidates of one fit share its time."
    ]
    if any("gain" in row for row in rows.values()):
        notes.append("Mean recall averages R@1, R@5 and R@10 both ways. The gain in it is over the starting model.")
    for name, meaning in _CANDIDATES.items():
        # With several published models, a candidate's name ends with its model's in brackets.
        if any(each == name or each.startswith(f"{name} (") for each in rows if "scores" in rows[each]):
            notes.append(f'"{name}" is {meaning}.')
    for name, row in rows.items():
        if "skipped" in row:
            notes.append(f"Not scored: {name}, because {row['skipped'].rstrip('.')}.")
    if results["optimistic"] and "caveats" not in results:  # version 0.1 had none
        notes.append("The scores below are optimistic: the same pairs chose the winner.")
    return notes


def conclusion(results: Results) -> list[str]:
    """What --config=auto gained, and what would help."""
    if "verdict" not in results:
        return []
    return [results["verdict"], *results["advice"]]


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:,.1f} min"
