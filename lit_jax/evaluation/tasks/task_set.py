"""Evaluation tasks (retrieval, queries, classification, probes), opened and checked before any long work."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool

from input_pipeline import contents
from input_pipeline.errors import InputError
from input_pipeline.pairs import ImageSet, Indices, Pairs, noun_of
from lit_jax.config import DataConfig, EvalConfig
from lit_jax.evaluation import hub_reference, judgments
from lit_jax.evaluation.benchmarks.catalogue import SUITES
from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.tasks import opening
from lit_jax.evaluation.tasks.embedder import Cache, Embedder
from lit_jax.evaluation.tasks.opening import Task
from lit_jax.evaluation.tasks.probing import Probing
from lit_jax.evaluation.tasks.queries import GradedSearch
from lit_jax.evaluation.tasks.retrieval import Retrieval
from lit_jax.features import Sides
from lit_jax.model import Model

log = logging.getLogger(__name__)

IsSeen = Callable[[ImageSet, Indices], Bool[np.ndarray, " n"]]  # which of these images a model was trained on


class Tasks:
    """A set of tasks to score models on. With several hosts, all must make the same calls, and all get the results."""

    def __init__(self, tasks: dict[str, Task]) -> None:
        self.tasks = tasks  # by the field that asked for each
        self.caches = Cache(), Cache()
        self.caveats: list[str] = []  # which every evaluation gets
        self._opened = tasks  # before anything was left out

    def __bool__(self) -> bool:
        return bool(self.tasks)

    @property
    def wanted(self) -> list[tuple[ImageSet, Indices]]:
        """Each source's images, and which of them the tasks embed."""
        references = [task.reference for task in self.tasks.values() if isinstance(task, Retrieval) and task.reference]
        return self.tested + [(shared.images, shared.chosen) for shared in references[:1]]

    @property
    def tested(self) -> list[tuple[ImageSet, Indices]]:
        """`wanted` without the hub reference, whose images are meant to be trained on."""
        found: dict[int, tuple[ImageSet, Indices]] = {}
        for images, chosen in (wanted for task in self.tasks.values() for wanted in task.wanted):
            _, earlier = found.get(id(images), (images, chosen))
            found[id(images)] = images, np.union1d(earlier, chosen)
        return list(found.values())

    def digests(self) -> dict[str, str | None]:
        """A digest of each task's data as the user gave it, whatever `without` has left out."""
        found: dict[str, str | None] = {"data.eval": None, "data.zero_shot": None}
        for field, task in self._opened.items():
            found[field] = task.digest()
            found[contents.IMAGE_OF + field] = contents.digest(contents.of(*task.scored))
        return found

    def replacing(self, field: str, task: Task) -> "Tasks":
        """Returns these tasks with one of them scored in another way. The caveats and digests stay."""
        changed = Tasks(self.tasks | {field: task})
        changed.caveats, changed._opened = list(self.caveats), self._opened
        return changed

    def without(
        self, is_seen: IsSeen, trained: str = "the model was trained on", fields: Sequence[str] | None = None
    ) -> "Tasks":
        """Leaves the images that a model has seen out of every score, with a caveat that says how many.

        Args:
            is_seen: Takes a task's images and the numbers of those that it scores. Says which of those were seen.
            trained: Who saw them, as in "... 3 of the 80 images". It reaches the model card, and so must hold no path.
            fields: Those whose tasks to look at, if not all.

        Raises:
            InputError: If a task is left with nothing to score.
        """
        reduced = Tasks(dict(self.tasks))
        reduced.caveats, reduced._opened = list(self.caveats), self._opened
        for field in self.tasks if fields is None else fields:
            task = self.tasks[field]
            images, chosen = task.scored
            seen = chosen[is_seen(images, chosen)]
            if not len(seen):
                continue
            rest = task.without(seen)
            if rest is None:
                raise InputError(
                    f"Nothing is left to score in {field}, {images.unreadable.source}: {trained} {len(seen):,} of its "
                    f"{len(chosen):,} images. Name other images to score on, or hold some out of training with "
                    "--config.data.eval_share."
                )
            _, left = rest.scored
            overlap = f"{len(seen):,} of the {len(chosen):,} {noun_of(images)} of {field}"
            caveat = f"{trained} {overlap}, so only {len(left):,} are scored."
            caveat = caveat[0].upper() + caveat[1:]
            log.warning("%s", caveat)
            reduced.tasks[field] = rest
            reduced.caveats.append(caveat)
        return reduced

    def evaluate(self, model: Model, features: Sides | None = None, full: bool = True) -> Evaluation:
        """Scores every task. `features` say where the towers' features come from. Without them, both towers run.

        Without `full`, as during training, it leaves out the linear probe and the report's examples.
        """
        embedder = Embedder(model, features, self.caches, progress_bars=full)
        found = Evaluation(caveats=list(self.caveats))
        for task in self.tasks.values():
            found |= task.evaluate(embedder, full)
        return found | _suites(found)

    def search(
        self, model: Model, features: Sides | None, queries: Sequence[str], hits: int = 5
    ) -> dict[str, list[str]]:
        """The names of the held-out images that fit each query best."""
        task = self.tasks.get("data.eval")
        if not (queries and isinstance(task, Retrieval)):
            return {}
        images, shown = Embedder(model, features, self.caches, progress_bars=False).images(*task.scored)
        best = shown[np.argsort(-model.encode_texts(queries) @ images.T)[:, :hits]]
        return {query: list(map(task.pairs.pictures.name, row)) for query, row in zip(queries, best, strict=True)}


def _suites(found: Evaluation) -> Evaluation:
    """The mean accuracy of each suite whose members were all scored."""
    means = Evaluation()
    for suite, members in SUITES.items():
        parts = {member: found.only(f"{member}/zero_shot_top1", called="zero_shot_top1") for member in members}
        if all(part.estimates for part in parts.values()):
            means |= Evaluation.average(parts, independent=True).under(suite)
    return means


def open_tasks(data: DataConfig, settings: EvalConfig, held_out: Pairs | None = None) -> Tasks:
    """Opens the tasks that the two config sections name. `held_out` is the pairs of data.eval or data.eval_share."""
    tasks: dict[str, Task] = {}
    if held_out is not None:
        split = "all" if data.eval else f"{data.eval_share:g} of the groups, held out"
        tasks["data.eval"] = Retrieval(held_out, split, settings.protocol)
    if data.queries:
        table = judgments.read(data)
        tasks["data.queries"] = GradedSearch(table, np.arange(len(table.gallery)))
    tasks |= opening.own_classes(data, settings)
    tasks |= opening.named_tasks(data, settings)
    if (settings.few_shot or settings.linear_probe) and not any(isinstance(task, Probing) for task in tasks.values()):
        raise InputError(
            "The probes need labelled images to fit on. Name them with --config.eval.probe_train=FOLDER, beside "
            "--config.data.zero_shot, or choose a named task that has a train split."
        )
    if settings.hub_reference:
        tasks |= _with_hub_reference(tasks, settings.hub_reference, data)
    opened = Tasks(tasks)
    _find_missing_files(opened)
    return opened


def _with_hub_reference(tasks: dict[str, Task], source: str, data: DataConfig) -> dict[str, Task]:
    """The retrieval tasks, now also scored under hub correction."""
    retrievals = {field: task for field, task in tasks.items() if isinstance(task, Retrieval)}
    if not retrievals:
        raise InputError("eval.hub_reference corrects retrieval. Name held-out pairs with --config.data.eval.")
    reference = hub_reference.for_evaluation(source, data, [task.scored for task in retrievals.values()])
    return {field: dataclasses.replace(task, reference=reference) for field, task in retrievals.items()}


def _find_missing_files(tasks: Tasks) -> None:
    """Reports missing files now, and not in the last evaluation. Working out an image's identity finds its file."""
    for images, _ in tasks.wanted:
        _ = images.identities
