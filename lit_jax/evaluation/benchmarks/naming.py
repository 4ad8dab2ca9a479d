"""From a data set's own classes (WordNet ids, numbers, folder names) to those that compete, by published name."""

import logging
import re

import numpy as np

from input_pipeline.errors import InputError
from lit_jax.evaluation import prompts
from lit_jax.evaluation.benchmarks.catalogue import IMAGENET, Benchmark
from lit_jax.evaluation.benchmarks.published import Published, installed
from lit_jax.evaluation.labelled import Labelled

log = logging.getLogger(__name__)


def named(task: str, benchmark: Benchmark, test: Labelled, published: Published, in_order: bool) -> Labelled:
    """With `in_order`, the classes are known to be the benchmark's, all of them and in the standard order."""
    if benchmark.names is None:
        if not published.is_english:
            raise published.untranslated(task)
        if numbered := [name for name in test.names if name.isdecimal()]:
            raise InputError(f"{test.source} has a class called {numbered[0]}, and {task} needs their real names.")
        if task == "objectnet":  # its names are already words, some with a slash
            return test
        return test.renamed([re.sub(r"^/\w/|[_/]", " ", name).strip() for name in test.names])  # /a/apse/indoor

    names = published.names(benchmark.names)
    if benchmark.names == IMAGENET:
        keys = published.wordnet_ids()
        members = np.searchsorted(keys, published.wordnet_ids(benchmark.subset)).tolist()
    else:
        keys = _caltech_folders() if task == "caltech101" else published.english_names(benchmark.names)
        members = list(range(len(keys)))
    if in_order and len(test.names) == len(members):
        numbers = members
    else:
        numbers = _numbers(task, benchmark, test, keys, members)
    place = {number: place for place, number in enumerate(number for number in members if number in names)}
    renamed = test.renamed([names[number] for number in place], np.array([place.get(n, -1) for n in numbers]))
    if left_out := len(test.wanted[1]) - len(renamed.wanted[1]):
        log.info("%s: %d pictures are of none of the %d classes that compete.", task, left_out, len(place))
    return renamed


def _numbers(task: str, benchmark: Benchmark, test: Labelled, keys: list[str], members: list[int]) -> list[int]:
    """Each class's number in the published list, told by its name or by the number that it is called."""
    known = {prompts.plain(key): number for number, key in enumerate(keys)}
    if not benchmark.subset:  # a subset's numbers could count within it, or within all of ImageNet
        known |= {str(benchmark.first_folder + number): number for number in members}
    spellings = [str(int(name)) if name.isdecimal() else prompts.plain(name) for name in test.names]
    if unknown := [name for name, spelling in zip(test.names, spellings, strict=True) if spelling not in known]:
        raise InputError(
            f"{test.source} has a class {unknown[0]!r} that {task} has not. "
            f"Its folders are named like {keys[members[0]]!r}."
        )
    return [known[spelling] for spelling in spellings]


def _caltech_folders() -> list[str]:
    """Its published names are not its folders' names, but TFDS lists those in the same order."""
    if (package := installed("tensorflow_datasets")) is None:
        raise InputError("caltech101 takes the order of its classes from tensorflow-datasets. Install that.")
    return prompts.read_lines(package / "image_classification/caltech101_labels.txt")
