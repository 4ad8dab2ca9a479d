"""Measures how fast JPEGs are loaded, on Linux, beside open_clip's transforms. It prints two Markdown tables.

python -m benchmarks.input coco/val2017
"""

import argparse
import collections
import functools
import importlib.util
import itertools
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks import report
from input_pipeline.images import loader
from input_pipeline.images.augment import Augmentation
from input_pipeline.images.decoding import Preprocessing
from input_pipeline.io import columns
from input_pipeline.io.tf import cores, tensorflow
from input_pipeline.pairs import ImageFiles

SIZE, BATCH, PASSES, THUMBNAIL = 224, 256, 3, 16
DECODERS = ("tf.data", "Pillow")
AUGMENTATIONS = {
    "Centre crop": Augmentation(),
    "Random crop": Augmentation(0.9),  # open_clip's default
    "And RandAugment": Augmentation(0.9, True, 2, 10),
}
Pass = Iterator[int]  # over some images, giving the size of each batch
Table = dict[str, dict[str, str]]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.input", description=__doc__)
    parser.add_argument("folder", type=Path, help="of full-size photos, which are repeated if they are few")
    parser.add_argument("--images", type=int, default=384, help="in a pass; default: %(default)s")
    arguments = parser.parse_args(argv)
    jpegs = sorted(path for path in arguments.folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not jpegs or arguments.images < 1:
        parser.error(f"{arguments.folder} must hold a JPEG, and --images be at least 1.")
    if not all(map(importlib.util.find_spec, ("tensorflow", "open_clip"))):
        parser.error("It needs TensorFlow and open_clip: install the test extra.")
    paths = [str(path.resolve()) for path in itertools.islice(itertools.cycle(jpegs), arguments.images)]
    _print("Images a second of one core", core_rates(paths))
    _print("Serial ms an image", serial_times(paths[0], 32 * len(paths)))


def core_rates(paths: list[str]) -> Table:
    """Measures rates by the CPU time of all threads. The loaders take turns, so that a drifting speed favours none."""
    loaders = {name: functools.partial(_ours, name) for name in DECODERS} | {"open_clip": _open_clip}
    times = collections.defaultdict(list)
    for _, column, row in itertools.product(range(PASSES), AUGMENTATIONS, loaders):
        load = functools.partial(loaders[row], size=SIZE, augmentation=AUGMENTATIONS[column])
        is_first = not times[row, column]
        times[row, column].append(_per_image(_cpu_seconds, load, paths, is_first))
    table: Table = {row: {} for row in loaders}
    for (row, column), seconds in times.items():
        table[row][column] = f"{1 / statistics.median(seconds):,.0f}"
    return table


def serial_times(path: str, count: int) -> Table:
    """Measures the CPU time of Python, which holds the GIL and so caps a host with any number of cores.

    It is taken on a thumbnail. That leaves out the work on pixels, for which Pillow and NumPy release the GIL.
    """
    table: Table = collections.defaultdict(dict)
    with tempfile.NamedTemporaryFile(suffix=".jpg") as file, Image.open(path) as photo:
        photo.resize((THUMBNAIL, THUMBNAIL)).save(file.name)
        for row, (column, augmentation) in itertools.product(DECODERS, AUGMENTATIONS.items()):
            load = functools.partial(_ours, row, size=THUMBNAIL, augmentation=augmentation)
            seconds = _per_image(_python_seconds, load, [file.name] * count)
            table[row][column] = f"{1e3 * seconds:.3f}"
    return table


def _per_image(
    seconds: Callable[[Pass], float], load: Callable[[list[str]], Pass], paths: list[str], is_first: bool = True
) -> float:
    """Leaves out what starting a pass costs, by subtracting a short one. The very first also imports and traces."""
    few = paths[:1] * 2 * cores()
    if is_first:
        sum(load(few))
    return (seconds(load(few + paths)) - seconds(load(few))) / len(paths)


def _cpu_seconds(batches: Pass) -> float:
    before = time.process_time()
    sum(batches)
    return time.process_time() - before


def _python_seconds(batches: Pass) -> float:
    """Adds up the time of the calling thread, of the loader's threads, and of tf.data's calls into Python."""
    tf = tensorflow()
    spent = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.thread_time()
            result = function(*arguments)
            spent.append(time.thread_time() - start)
            return result

        return call

    numpy_function = tf.numpy_function
    with (
        mock.patch.object(threading.Thread, "run", timed(threading.Thread.run)),
        mock.patch.object(tf, "numpy_function", lambda function, *rest: numpy_function(timed(function), *rest)),
    ):
        next(batches)  # builds tf.data's graph, whose time varies by more than all the rest takes
        timed(sum)(batches)
    return sum(spent)


def _ours(decoder: str, paths: list[str], size: int, augmentation: Augmentation) -> Pass:
    images = ImageFiles("photos", "/", columns.as_text(paths), 0)
    rng = np.random.default_rng(0)
    requests = (
        loader.Request(rows, rng.random((len(rows), augmentation.draws)))
        for rows, _ in loader.in_batches(np.arange(len(paths)), BATCH)
    )
    with mock.patch.multiple(loader, FEW=0, tensorflow=tensorflow if decoder == "tf.data" else lambda: None):
        for batch in loader.load_batches(images, requests, Preprocessing(size, "crop", "bicubic"), augmentation):
            yield batch.faults.count("")


def _open_clip(paths: list[str], size: int, augmentation: Augmentation) -> Pass:
    """Does what a worker of open_clip's loader does, without handing the batch over. RandAugment is torchvision's."""
    import open_clip
    import torch
    from torchvision import transforms

    torch.set_num_threads(1)
    transform = open_clip.image_transform(size, is_train=bool(augmentation))
    if augmentation.randaugment_ops:
        transform.transforms[1:1] = transforms.RandomHorizontalFlip(), transforms.RandAugment(2, 30)
    for first in range(0, len(paths), BATCH):
        yield len(torch.stack([transform(Image.open(path)) for path in paths[first : first + BATCH]]))


def _print(title: str, table: Table) -> None:
    lines = [[row, *cells.values()] for row, cells in table.items()]
    print(report.table([title, *AUGMENTATIONS], lines), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
