"""Opens the tasks on the user's own classes, and on the named benchmarks."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from input_pipeline import sources
from input_pipeline.errors import InputError, StorageError
from input_pipeline.io import files
from input_pipeline.sources import mixture
from input_pipeline.sources.formats import clip_benchmark
from lit_jax.config import DataConfig, EvalConfig
from lit_jax.evaluation.benchmarks import catalogue, layouts, prompts
from lit_jax.evaluation.benchmarks.catalogue import BENCHMARKS, Benchmark
from lit_jax.evaluation.benchmarks.labelled import Labelled
from lit_jax.evaluation.benchmarks.published import Published
from lit_jax.evaluation.tasks.probing import Probing
from lit_jax.evaluation.tasks.queries import GradedSearch
from lit_jax.evaluation.tasks.retrieval import Retrieval
from lit_jax.evaluation.tasks.zero_shot import ZeroShot
from lit_jax.model import TEMPLATES

log = logging.getLogger(__name__)

Task = Retrieval | GradedSearch | ZeroShot | Probing
Templates = tuple[Sequence[str], str]  # and where they came from

_OWN_TEMPLATES = "zeroshot_classification_templates.txt"  # in CLIP_benchmark's layout
_UNKNOWN = Benchmark(classes=0)


def own_classes(data: DataConfig, settings: EvalConfig) -> dict[str, Task]:
    """Opens data.zero_shot, and the probes that are scored on it."""
    _check_class_settings(data, settings)
    if not data.zero_shot:
        return {}
    root = files.path(data.zero_shot)
    test = _read_classes(data.zero_shot, "test" if clip_benchmark.fits(root) else "all", data, settings)
    templates = _users_templates(settings)
    if templates is None and data.templates:
        templates = data.templates, "data.templates"
    task = _with_own_prompts("", test, root, templates)
    if settings.class_names:
        task = _with_class_names(task, test.names, settings.class_names)
    task = _check_class_names(task, "data.zero_shot", probed=bool(settings.probe_train))
    tasks: dict[str, Task] = {"data.zero_shot": task}
    if settings.probe_train:
        train = _read_classes(settings.probe_train, "all", data, settings, evaluation=False)
        if np.array_equal(train.images.identities, test.images.identities):
            raise InputError(
                "eval.probe_train is data.zero_shot itself. The probes need other images to fit on, as in SOURCE@train."
            )
        tasks["eval.probe_train"] = Probing.of(train, test, settings.few_shot, settings.linear_probe)
    return tasks


def _check_class_settings(data: DataConfig, settings: EvalConfig) -> None:
    for field in ("class_names", "probe_train"):
        if getattr(settings, field) and not data.zero_shot:
            raise InputError(f"eval.{field} goes with test images. Name them with --config.data.zero_shot.")
    if settings.probe_train and not (settings.few_shot or settings.linear_probe):
        raise InputError("eval.probe_train needs --config.eval.few_shot=1,5,10 or --config.eval.linear_probe=true.")


def _read_classes(source: str, split: str, data: DataConfig, settings: EvalConfig, evaluation: bool = True) -> Labelled:
    """`split` is what the results call the images, unless the source names one after an @."""
    classes = sources.read_classes(
        source,
        data.max_unreadable,
        data_dir=settings.data_dir,
        label_column=data.label_column,
        image_column=data.image_column,
        image_folder=data.image_folder,
        evaluation=evaluation,
    )
    if "@" in source.rpartition("/")[2]:
        split = source.rpartition("@")[2]
    return Labelled.of(classes, split)


def _with_class_names(task: ZeroShot, folders: list[str], file: str) -> ZeroShot:
    names = prompts.read_class_names(files.path(file), folders)
    test = task.test.renamed(names)
    repeated = [alike[0] for alike in prompts.alike(names, map(prompts.plain, names))]
    if repeated:
        listed = ", ".join(repeated[:10])
        test = test.with_caveat(f"eval.class_names repeats names, which prompts cannot tell apart: {listed}.")
    return dataclasses.replace(task, test=test, names_from=file)


def locate_named_tasks(settings: EvalConfig) -> dict[str, Path | None]:
    """Returns the place of each of eval.tasks, or None where TFDS has yet to prepare it. Nothing is read or fetched.

    Raises:
        InputError: It lists all that the user must fetch or mend, so that one attempt is enough to learn of it.
    """
    published = Published(settings.prompts, settings.language)
    roots = {}
    faults: list[str] = []
    for name, folder in catalogue.parse(settings.tasks).items():
        benchmark = BENCHMARKS.get(name, _UNKNOWN)
        with _noting(faults):
            roots[name] = layouts.locate(name, benchmark, folder, settings.data_dir)
        root = roots.get(name)
        may_have_own_prompts = root is not None and (settings.templates or clip_benchmark.fits(root))
        if benchmark.classes and not may_have_own_prompts:
            with _noting(faults):
                published.templates(name)
    if faults:
        advice = "To go without these scores, name other tasks or set --config.eval.tasks=None."
        raise InputError("\n".join([*dict.fromkeys(faults), advice]))
    return roots


@contextlib.contextmanager
def _noting(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except StorageError:  # which fetching does not mend
        raise
    except InputError as error:
        faults.append(str(error))


def named_tasks(data: DataConfig, settings: EvalConfig) -> dict[str, Task]:
    """Opens eval.tasks. All that the user must fetch or mend comes up before any download starts."""
    published = Published(settings.prompts, settings.language)
    roots = locate_named_tasks(settings)
    tasks: dict[str, Task] = {}
    for name, root in roots.items():
        root = root or layouts.prepare(name, BENCHMARKS[name], settings.data_dir)
        tasks |= _open_named(name, root, published, data, settings)
    return tasks


def _open_named(name: str, root: Path, published: Published, data: DataConfig, settings: EvalConfig) -> dict[str, Task]:
    field = f"the task {name}"
    if root.is_file():  # the user's own table, which is read and scored as data.eval is
        pairs = mixture.read_evaluation(str(root), sources.Options.of(data))
        return {field: Retrieval(pairs, "all", settings.protocol, name)}

    max_unreadable = data.max_unreadable
    if clip_benchmark.fits(root) and clip_benchmark.kind(root) == "retrieval":
        pairs = sources.read_pairs(str(root), sources.Options(max_unreadable=max_unreadable, split="test"))
        return {field: Retrieval(pairs, "test", "papers", name)}  # so that it compares with published scores

    benchmark = BENCHMARKS.get(name, _UNKNOWN)
    if benchmark.pairs:
        pairs = sources.read_pairs(f"{root}/{benchmark.pairs}", sources.Options(max_unreadable=max_unreadable))
        return {field: Retrieval(pairs, "test", "papers", name)}

    probed = bool(settings.few_shot or settings.linear_probe)
    test, train = layouts.read(name, benchmark, root, probed, max_unreadable)
    task = _with_prompts(name, test, root, published, _users_templates(settings), probed)
    present = len(np.unique(task.test.label))
    if benchmark.classes and published.is_english and present != benchmark.classes:
        caveat = (
            f"This copy of {name} has images of {present} classes, not of {benchmark.classes}. "
            "Its scores do not compare with published ones."
        )
        task = dataclasses.replace(task, test=task.test.with_caveat(caveat))
    tasks: dict[str, Task] = {field: task}
    if train is not None:
        tasks[f"{field}'s probes"] = Probing.of(train, test, settings.few_shot, settings.linear_probe, name)
    elif probed:
        log.info("%s has no train split, and so no probes.", name)
    return tasks


def _with_prompts(
    name: str, test: Labelled, root: Path, published: Published, templates: Templates | None, probed: bool
) -> ZeroShot:
    """A named task with the prompts that its data brings, or else the published ones. The user's `templates` win."""
    packed = clip_benchmark.fits(root)
    brings_prompts = packed and published.is_english and (root / _OWN_TEMPLATES).exists()
    if name not in BENCHMARKS or brings_prompts:
        return _check_class_names(_with_own_prompts(name, test, root, templates), f"the task {name}", probed)
    if templates is None:
        templates = published.templates(name), published.origin
    renamed = published.rename(name, test, in_order=packed or layouts.is_tfds(root))
    names_from = published.origin if BENCHMARKS[name].names else "the data set"
    return ZeroShot(renamed, *templates, names_from, name)


def _users_templates(settings: EvalConfig) -> Templates | None:
    if not settings.templates:
        return None
    return prompts.read_templates(files.path(settings.templates)), settings.templates


def _with_own_prompts(name: str, test: Labelled, root: Path, templates: Templates | None) -> ZeroShot:
    """A task with the data set's own class names and, unless the user gave `templates`, its templates or ours."""
    if not templates and (root / _OWN_TEMPLATES).exists():
        templates = prompts.read_templates(root / _OWN_TEMPLATES), "the data set"
    if not (test.words or clip_benchmark.fits(root)):
        test = test.renamed([name.replace("_", " ") for name in test.names])
    return ZeroShot(test, *(templates or (TEMPLATES, "lit_jax")), "the data set", name)


def _check_class_names(task: ZeroShot, field: str, probed: bool) -> ZeroShot:
    """Refuses names that are codes, unless probes, which read no names, are wanted. Numbers get a caveat."""
    names = task.test.names
    if all(re.fullmatch(r"n\d{8}", name) for name in names):
        caveat = (
            f"The classes of {field} are WordNet ids, which no model can read. "
            "Use --config.eval.tasks=imagenet=FOLDER, or name them with --config.eval.class_names."
        )
        if not probed:
            raise InputError(caveat)
    elif all(name.isdecimal() for name in names):
        caveat = (
            f"The classes of {field} are called by numbers. "
            "Unless its images show those numbers, name the classes with --config.eval.class_names."
        )
    else:
        return task
    return dataclasses.replace(task, test=task.test.with_caveat(caveat))
