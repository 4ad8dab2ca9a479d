"""Evaluation tasks (retrieval, zero-shot classification, probes), opened and checked before any long work."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from input_pipeline.embeddings.store import Store
from input_pipeline.errors import InputError
from input_pipeline.pairs import ImageSet, Indices, Pairs
from lit_jax.config import DataConfig, EvalConfig
from lit_jax.evaluation import hub_reference, intervals
from lit_jax.evaluation.benchmarks.catalogue import SUITES
from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.tasks import opening
from lit_jax.evaluation.tasks.embedder import Cache, Embedder
from lit_jax.evaluation.tasks.opening import Task
from lit_jax.evaluation.tasks.probing import Probing
from lit_jax.evaluation.tasks.retrieval import Retrieval
from lit_jax.model import Model


class Tasks:
    """A set of tasks to score models on. With several hosts, all must make the same calls, and all get the results."""

    def __init__(self, tasks: dict[str, Task]) -> None:
        self.tasks = tasks  # by the field that asked for each
        self.caches = Cache(), Cache()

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
        found = {field: task.digest() for field, task in self.tasks.items()}
        return {"data.eval": None, "data.zero_shot": None} | found

    def evaluate(self, model: Model, store: Store | None, full: bool = True) -> Evaluation:
        """Scores every task. A `store` must hold all that is `wanted`: what it lacks counts as unreadable.

        Without `full`, as during training, it leaves out the linear probe and the report's examples.
        """
        embedder, found = Embedder(model, store, self.caches, progress_bars=full), Evaluation()
        for task in self.tasks.values():
            found |= task.evaluate(embedder, full)
        return found | _suites(found)

    def search(self, model: Model, store: Store | None, queries: Sequence[str], hits: int = 5) -> dict[str, list[str]]:
        """The names of the held-out images that fit each query best."""
        task = self.tasks.get("data.eval")
        if not (queries and isinstance(task, Retrieval)):
            return {}
        images, shown = Embedder(model, store, self.caches, progress_bars=False).images(*task.wanted[0])
        best = shown[np.argsort(-model.encode_texts(queries) @ images.T)[:, :hits]]
        return {query: list(map(task.pairs.pictures.name, row)) for query, row in zip(queries, best, strict=True)}


def _suites(found: Evaluation) -> Evaluation:
    """The mean accuracy of each suite whose members were all scored."""
    means = {}
    for suite, members in SUITES.items():
        names = [f"{member}/zero_shot_top1" for member in members]
        if all(name in found.estimates for name in names):
            means[f"{suite}/zero_shot_top1"] = intervals.average([found.estimates[n] for n in names], independent=True)
    return Evaluation(means)


def open_tasks(data: DataConfig, settings: EvalConfig, held_out: Pairs | None = None) -> Tasks:
    """Opens the tasks that the two config sections name. `held_out` is the pairs of data.eval or data.eval_share."""
    tasks: dict[str, Task] = {}
    if held_out is not None:
        tasks["data.eval"] = Retrieval(held_out, "all" if data.eval else f"{data.eval_share:g} of the groups, held out")
    tasks |= opening.own_classes(data, settings) | opening.named_tasks(settings, data.max_unreadable)
    if (settings.few_shot or settings.linear_probe) and not any(isinstance(task, Probing) for task in tasks.values()):
        raise InputError(
            "The probes need labelled images to fit on. Name them with --config.eval.probe_train=FOLDER, beside "
            "--config.data.zero_shot, or choose a named task that has a train split."
        )
    if settings.hub_reference:
        retrievals = {field: task for field, task in tasks.items() if isinstance(task, Retrieval)}
        if not retrievals:
            raise InputError("eval.hub_reference corrects retrieval. Name held-out pairs with --config.data.eval.")
        reference = hub_reference.for_evaluation(settings.hub_reference, data, Tasks({**retrievals}).tested)
        tasks |= {field: dataclasses.replace(task, reference=reference) for field, task in retrievals.items()}
    opened = Tasks(tasks)
    for images, _ in opened.wanted:
        images.identities  # noqa: B018  (finds missing files now, and not in the last evaluation)
    return opened
