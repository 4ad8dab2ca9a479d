"""Images decoded in parallel, in a fixed order, ahead of their use."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from input_pipeline.errors import BucketError, InputError
from input_pipeline.images import Pixels
from input_pipeline.io.tf import cores, map_on_all_cores, tensorflow

Load = Callable[[int], Pixels]


class Loaded(NamedTuple):
    pixels: UInt8[np.ndarray, "batch size size 3"]  # black where unreadable
    faults: list[str]  # empty where readable


def load_batches(load: Load, count: int, batch_size: int, size: int) -> Iterator[Loaded]:
    """`load(0)` to `load(count - 1)` in batches, through tf.data. The last batch may be short."""
    tf = tensorflow() if count else None
    if tf is None:
        yield from load_batches_in_threads(load, count, batch_size, size)
        return

    errors: list[Exception] = []

    def load_one(index: np.int64) -> tuple[Pixels, bytes]:
        try:
            pixels, fault = _attempt(load, int(index), size)
        except Exception as error:  # tf.data would bury it in one of its own
            errors.append(error)
            return np.zeros((size, size, 3), np.uint8), b"stopped"
        return pixels, fault.encode(errors="replace")

    dataset = map_on_all_cores(
        tf.data.Dataset.range(count),
        lambda index: tuple(tf.numpy_function(load_one, [index], (tf.uint8, tf.string), stateful=False)),
    )
    for pixels, faults in dataset.batch(batch_size).prefetch(2).as_numpy_iterator():
        if errors:
            raise errors[0]
        yield Loaded(pixels, [fault.decode() for fault in faults])


def load_batches_in_threads(load: Load, count: int, batch_size: int, size: int) -> Iterator[Loaded]:
    """The same batches without TensorFlow, for inference."""
    with ThreadPoolExecutor(cores()) as pool:

        def start(first: int) -> Iterator[tuple[Pixels, str]]:
            return pool.map(lambda index: _attempt(load, index, size), range(first, min(first + batch_size, count)))

        ahead = start(0)
        for first in range(0, count, batch_size):
            current, ahead = ahead, start(first + batch_size)
            pixels, faults = zip(*current, strict=True)
            yield Loaded(np.stack(pixels), list(faults))


def _attempt(load: Load, index: int, size: int) -> tuple[Pixels, str]:
    try:
        return load(index), ""
    except BucketError:
        raise
    except InputError as error:
        return np.zeros((size, size, 3), np.uint8), str(error)
