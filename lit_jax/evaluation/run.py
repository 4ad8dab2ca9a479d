"""Evaluating a loaded model from Python."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from input_pipeline import sources
from input_pipeline.errors import InputError
from input_pipeline.seen import Seen
from input_pipeline.sources import memory, mixture
from lit_jax import config as configs
from lit_jax.config import Config, DataConfig, EvalConfig
from lit_jax.evaluation import unseen
from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.tasks.task_set import Tasks, open_tasks
from lit_jax.model import Model


def evaluate(
    model: Model,
    tasks: str | Sequence[str] = (),
    *,
    pairs: Any = None,
    classes: str | os.PathLike[str] | None = None,
    templates: str | Sequence[str] | Path | None = None,
    **fields: Any,
) -> Evaluation:
    """Scores a model on named tasks, on a table of `pairs`, and on a folder of `classes`.

        lit_jax.evaluate(model, "cifar10").scores
        print(lit_jax.evaluate(model, pairs="val.tsv", language_column="lang"))
        print(lit_jax.evaluate(model, queries="judged.csv", gallery="catalogue/"))

    `pairs` is a source's path, or any data in memory that `lit_jax.train` takes.
    `templates` are those for `classes` or, as a `Path`, a file of them for every task.
    Other keywords are fields of the config's `eval` section or, failing that, of its `data` section.
    Images that the model was trained on are left out, unless `include_trained=True`.
    Returns the scores with their 95% intervals. Raises `InputError` for data or settings that cannot be scored.
    """
    in_memory = None
    if pairs is not None and not isinstance(pairs, str | os.PathLike):
        in_memory, pairs = pairs, "<eval pairs in memory>"
    changes: dict[str, Any] = {"eval.tasks": tasks, "data.eval": pairs, "data.zero_shot": classes}
    changes["eval.templates" if isinstance(templates, Path) else "data.templates"] = templates
    for name, value in fields.items():
        section = "eval" if hasattr(Config().eval, name) else "data"
        changes[f"{section}.{name}"] = value
    config = configs.build(Config(), changes)
    seen = Seen.from_bytes(model.bundle.seen, "the model")
    opened = open_alone(config.data, config.eval, in_memory)
    return unseen.only(opened, seen, config.eval.include_trained).evaluate(model, None)


def open_alone(data: DataConfig, settings: EvalConfig, in_memory: Any = None) -> Tasks:
    """Opens the tasks of an evaluation that is not part of a training run."""
    options, pairs = sources.Options.of(data), None
    if in_memory is not None:
        pairs = memory.read(in_memory, dataclasses.replace(options, split=None, evaluation=True), "the pairs")
    elif data.eval:
        pairs = mixture.read_evaluation(data.eval, options)
    tasks = open_tasks(data, settings, pairs)
    if not tasks:
        raise InputError(
            "Say what to evaluate on: pairs with --config.data.eval=TABLE, queries with --config.data.queries=TABLE, "
            "classes with --config.data.zero_shot=FOLDER, or a benchmark such as --config.eval.tasks=cifar10."
        )
    return tasks
