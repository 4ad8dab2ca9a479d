"""Batches of images, decoded on all cores, in a fixed order and ahead of their use.

A batch is split into chunks, and each image goes to the first of three decoders that takes it:

1. tf.data takes ordinary JPEGs and PNGs (tf_loader.py).
2. Worker processes take any other file that is not large, once there have been many (workers.py).
3. This process's threads take the rest, and word every fault.
"""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Int, UInt8

from input_pipeline.errors import InputError, StorageError
from input_pipeline.images.augment import Augmentation, Draws
from input_pipeline.images.decoding import ImageLike, Preprocessing
from input_pipeline.images.workers import Workers
from input_pipeline.io.tf import cores, tensorflow
from input_pipeline.pairs import ImageSet

FEW = 512  # images that are decoded sooner than TensorFlow or a process starts
CHUNK = 64  # images at most that are handed over at once,
CHUNK_BYTES = 10 << 20  # and the most that their pixels take
SMALL_FILE = 1 << 20  # bytes. A larger file is never read ahead.

Result = TypeVar("Result")


class Request(NamedTuple):
    """A batch to load."""

    indices: Int[np.ndarray, " batch"]
    draws: Draws | None = None  # for augmentation


class Loaded(NamedTuple):
    pixels: UInt8[np.ndarray, "batch size size 3"]  # black where unreadable
    faults: list[str]  # empty where readable


def load_batches(
    images: ImageSet,
    requests: Iterable[Request],
    preprocessing: Preprocessing,
    augmentation: Augmentation | None = None,
) -> Iterator[Loaded]:
    """Loads batches of a source's images.

    Args:
        images: The source's images.
        requests: The batches, none of them empty. They are read ahead, possibly on another thread.
        preprocessing: How to resize.
        augmentation: Random changes, which each request then brings the draws for.

    Raises:
        StorageError: A disk or bucket failed. Any other unreadable image is a fault in its batch.
    """
    # The decoders may round differently, so the choice depends on the source and not on how much is left to load.
    with_tf = len(images) >= FEW and preprocessing.interpolation in ("bilinear", "bicubic") and tensorflow() is not None
    return _Loader(images, preprocessing, augmentation or Augmentation()).load(requests, with_tf)


def load_images(images: Sequence[ImageLike], preprocessing: Preprocessing, batch_size: int) -> Iterator[Loaded]:
    """Loads a list of images in batches, of which the last may be short. This never imports TensorFlow."""
    requests = in_batches(np.arange(len(images)), batch_size)
    return _Loader(_Listed(images), preprocessing, Augmentation()).load(requests, with_tf=False)


def in_batches(indices: Int[np.ndarray, " n"], batch_size: int) -> Iterator[Request]:
    return (Request(indices[first : first + batch_size]) for first in range(0, len(indices), batch_size))


class _Listed:
    def __init__(self, images: Sequence[ImageLike]) -> None:
        self.open = images.__getitem__

    def read_many(self, indices: Int[np.ndarray, " n"], limit: int) -> list[str | bytes | None]:
        def file(image: ImageLike) -> str | bytes | None:
            if isinstance(image, str | os.PathLike):
                return str(os.fsdecode(image))  # not a subclass, such as NumPy's
            return image if isinstance(image, bytes) and len(image) <= limit else None

        return [file(self.open(index)) for index in indices.tolist()]


@dataclasses.dataclass
class _Chunk:
    batch: Loaded  # which it is decoded into,
    first: int  # from this row on
    indices: Int[np.ndarray, " n"]
    draws: Draws
    files: Sequence[str | bytes | None] = ()  # paths or contents, where the source has them at hand


class _Loader:
    def __init__(self, images: ImageSet | _Listed, preprocessing: Preprocessing, augmentation: Augmentation) -> None:
        self.images, self.preprocessing, self.augmentation = images, preprocessing, augmentation
        self.pool, self.workers = ThreadPoolExecutor(cores()), Workers(preprocessing, augmentation)
        self.given_to_pillow = 0

    def load(self, requests: Iterable[Request], with_tf: bool) -> Iterator[Loaded]:
        with contextlib.ExitStack() as stack:  # which unwinds from the last stage to the first
            stack.callback(self.workers.close)
            stack.callback(self.pool.shutdown, cancel_futures=True)
            chunks = ((chunk,) for chunk in self._split(requests))
            if with_tf:
                from input_pipeline.images.tf_loader import decode_chunks

                decoded = decode_chunks(self._ahead(self._read_for_tf, chunks), self.preprocessing, self.augmentation)
                finished = self._ahead(self._finish, stack.enter_context(contextlib.closing(decoded)), whole_batch=True)
            else:
                finished = self._ahead(lambda chunk: self._finish(self._read(chunk)), chunks, whole_batch=True)
            for chunk in finished:
                if chunk.first + len(chunk.indices) == len(chunk.batch.faults):
                    yield chunk.batch

    def _split(self, requests: Iterable[Request]) -> Iterator[_Chunk]:
        """Chunks start small and grow, so that even a few images keep every core busy."""
        size, threads, seen = self.preprocessing.size, cores(), 0
        for indices, draws in requests:
            batch = Loaded(np.empty((len(indices), size, size, 3), np.uint8), [""] * len(indices))
            draws, first = np.empty((len(indices), 0)) if draws is None else draws, 0
            while first < len(indices):
                count = max(1, min(seen // (4 * threads), CHUNK, CHUNK_BYTES // (3 * size**2), len(indices) - first))
                yield _Chunk(batch, first, indices[first : first + count], draws[first : first + count])
                first, seen = first + count, seen + count

    def _ahead(
        self, work: Callable[..., Result], tasks: Iterable[tuple], whole_batch: bool = False
    ) -> Iterator[Result]:
        """Runs tasks, which begin with their chunk, in order: two for each core ahead, and a whole batch if asked."""
        running: collections.deque[tuple[Future[Result], int]] = collections.deque()
        rows, depth = 0, 2 * cores()
        for task in tasks:
            rows += len(task[0].indices)
            running.append((self.pool.submit(work, *task), rows))
            while len(running) > depth and rows - running[0][1] >= whole_batch * len(task[0].batch.faults):
                yield running.popleft()[0].result()
        while running:
            yield running.popleft()[0].result()

    def _read(self, chunk: _Chunk) -> _Chunk:
        read_many = getattr(self.images, "read_many", None)
        chunk.files = read_many(chunk.indices, SMALL_FILE) if read_many else [None] * len(chunk.indices)
        return chunk

    def _read_for_tf(self, chunk: _Chunk) -> tuple[_Chunk, np.ndarray, Draws]:
        files = np.full((len(chunk.indices), 2), b"", object)
        for row, file in enumerate(self._read(chunk).files):
            if isinstance(file, bytes):
                files[row, 1] = file
            elif file is not None:
                try:
                    if 0 < os.stat(path := os.fsencode(file)).st_size <= SMALL_FILE:  # TensorFlow reads a file whole
                        files[row, 0] = path
                except (OSError, ValueError):  # Pillow will say what is wrong
                    pass
        return chunk, files, chunk.draws

    def _finish(self, chunk: _Chunk, rows: np.ndarray | None = None, decoded: np.ndarray | None = None) -> _Chunk:
        """Fills in a chunk: these rows, which tf.data has decoded, and the others by Pillow."""
        pixels, left = chunk.batch.pixels[chunk.first :], np.ones(len(chunk.indices), bool)
        if rows is not None:
            pixels[rows], left[rows] = decoded, False
        files = {row: file for row in np.flatnonzero(left).tolist() if (file := chunk.files[row]) is not None}
        self.given_to_pillow += len(files)
        if files and self.given_to_pillow > FEW:
            done = self.workers.decode(list(files.values()), chunk.draws[list(files)], [pixels[row] for row in files])
            left[list(files)] = np.logical_not(done)
        for row in np.flatnonzero(left).tolist():
            try:
                image = self.images.open(int(chunk.indices[row]))
                pixels[row] = self.augmentation(image, self.preprocessing, chunk.draws[row])
            except StorageError:
                raise
            except InputError as error:
                pixels[row], chunk.batch.faults[chunk.first + row] = 0, str(error)
        return chunk
