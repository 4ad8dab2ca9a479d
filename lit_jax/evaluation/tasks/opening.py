"""Opens the tasks on the user's own classes, and on the named benchmarks."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from input_pipeline import sources
from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.sources.formats import clip_benchmark
from lit_jax.config import DataConfig, EvalConfig
from lit_jax.evaluation.benchmarks import catalogue, layouts, prompts
from lit_jax.evaluation.benchmarks.catalogue import BENCHMARKS, Benchmark
from lit_jax.evaluation.benchmarks.labelled import Labelled
from lit_jax.evaluation.benchmarks.published import Published
from lit_jax.evaluation.tasks.probing import Probing
from lit_jax.evaluation.tasks.retrieval import Retrieval
from lit_jax.evaluation.tasks.zero_shot import ZeroShot
from lit_jax.model import TEMPLATES

log = logging.getLogger(__name__)

Task = Retrieval | ZeroShot | Probing
Templates = tuple[Sequence[str], str]  # and where they came from

_OWN_TEMPLATES = "zeroshot_classification_templates.txt"  # in CLIP_benchmark's layout
_UNKNOWN = Benchmark(classes=0)


def own_classes(data: DataConfig, settings: EvalConfig) -> dict[str, Task]:
    if not data.zero_shot:
        for field in ("class_names", "probe_train"):
            if getattr(settings, field):
                raise InputError(f"eval.{field} goes with test images. Name them with --config.data.zero_shot.")
        return {}
    if settings.probe_train and not (settings.few_shot or settings.linear_probe):
        raise InputError("eval.probe_train needs --config.eval.few_shot=1,5,10 or --config.eval.linear_probe=true.")

    def read(source: str, split: str | None) -> Labelled:
        of_a_table = {name: getattr(data, name) for name in ("label_column", "image_column", "image_folder")}
        classes = sources.read_classes(source, data.max_unreadable, data_dir=settings.data_dir, **of_a_table)
        return Labelled.of(classes, source.rpartition("@")[2] if "@" in source.rpartition("/")[2] else split or "all")

    root = files.path(data.zero_shot)
    test = read(data.zero_shot, "test" if clip_benchmark.fits(root) else None)
    templates = _users_templates(settings) or ((data.templates, "data.templates") if data.templates else None)
    task = _with_own_prompts("", test, root, templates)
    if settings.class_names:
        names = prompts.read_class_names(files.path(settings.class_names), test.names)
        task = dataclasses.replace(task, test=test.renamed(names), names_from=settings.class_names)
        if repeated := ", ".join(group[0] for group in prompts.alike(names, map(prompts.plain, names))[:10]):
            log.warning("%s repeats names, which prompts cannot tell apart: %s.", settings.class_names, repeated)
    _warn_of_codes(task.test)
    tasks: dict[str, Task] = {"data.zero_shot": task}
    if settings.probe_train:
        train = read(settings.probe_train, None)
        if np.array_equal(train.images.identities, test.images.identities):
            raise InputError("eval.probe_train is data.zero_shot itself. Give the probes others, as in SOURCE@train.")
        tasks["eval.probe_train"] = Probing.of(train, test, settings.few_shot, settings.linear_probe)
    return tasks


def named_tasks(settings: EvalConfig, max_unreadable: float) -> dict[str, Task]:
    published, asked = Published(settings.prompts, settings.language), catalogue.parse(settings.tasks)
    # All that the user must fetch or mend comes up before any download starts.
    roots = {
        name: layouts.locate(name, BENCHMARKS.get(name, _UNKNOWN), asked[name], settings.data_dir) for name in asked
    }
    for name, root in roots.items():
        if root is None:
            published.templates(name)
    tasks: dict[str, Task] = {}
    for name, root in roots.items():
        root = root or layouts.prepare(name, BENCHMARKS[name], settings.data_dir)
        tasks |= _open_named(name, root, published, settings, max_unreadable)
    return tasks


def _open_named(name: str, root: Path, published: Published, settings: EvalConfig, limit: float) -> dict[str, Task]:
    benchmark, field, packed = BENCHMARKS.get(name, _UNKNOWN), f"the task {name}", clip_benchmark.fits(root)
    if packed and clip_benchmark.kind(root) == "retrieval":
        pairs = sources.read_pairs(str(root), sources.Options(max_unreadable=limit, split="test"))
        return {field: Retrieval(pairs, "test", name)}

    probed, templates = bool(settings.few_shot or settings.linear_probe), _users_templates(settings)
    test, train = layouts.read(name, benchmark, root, probed, limit)
    if benchmark is _UNKNOWN or (packed and published.is_english and (root / _OWN_TEMPLATES).exists()):
        task = _with_own_prompts(name, test, root, templates)
        _warn_of_codes(test)
    else:
        templates = templates or (published.templates(name), published.origin)
        renamed = published.rename(name, test, in_order=packed or layouts.is_tfds(root))
        task = ZeroShot(renamed, *templates, published.origin if benchmark.names else "the data set", name)
    present = len(np.unique(task.test.label))
    if benchmark.classes and published.is_english and present != benchmark.classes:
        counts = f"{test.source} has images of {present} classes, and {name} has {benchmark.classes}"
        log.warning("%s. Its scores do not compare with published ones.", counts)
    tasks: dict[str, Task] = {field: task}
    if train is not None:
        tasks[f"{field}'s probes"] = Probing.of(train, test, settings.few_shot, settings.linear_probe, name)
    elif probed:
        log.info("%s has no train split, and so no probes.", name)
    return tasks


def _users_templates(settings: EvalConfig) -> Templates | None:
    return (prompts.read_templates(files.path(file)), file) if (file := settings.templates) else None


def _with_own_prompts(name: str, test: Labelled, root: Path, templates: Templates | None) -> ZeroShot:
    """A task with the data set's own class names and, unless the user gave `templates`, its templates or ours."""
    if not templates and (root / _OWN_TEMPLATES).exists():
        templates = prompts.read_templates(root / _OWN_TEMPLATES), "the data set"
    if not (test.words or clip_benchmark.fits(root)):
        test = test.renamed([name.replace("_", " ") for name in test.names])
    return ZeroShot(test, *(templates or (TEMPLATES, "lit_jax")), "the data set", name)


def _warn_of_codes(test: Labelled) -> None:
    if all(re.fullmatch(r"n\d{8}", name) for name in test.names):
        log.warning(
            "The classes of %s are WordNet ids, which no model can read. Use --config.eval.tasks=imagenet=FOLDER, or "
            "name them with --config.eval.class_names.",
            test.source,
        )
    elif all(name.isdecimal() for name in test.names):
        advice = "Unless its images show those numbers, name the classes with --config.eval.class_names"
        log.warning("The classes of %s are called by numbers. %s.", test.source, advice)
