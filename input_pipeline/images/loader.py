"""Batches of images, decoded on all cores, in a fixed order and ahead of their use.

A batch is split into chunks. tf.data decodes a chunk's ordinary JPEGs and PNGs (tf_loader.py). Pillow, on a pool of
threads, decodes the rest and words every fault. Where TensorFlow is absent, Pillow decodes them all.
"""

import collections
import contextlib
import dataclasses
import errno
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt8

from input_pipeline.errors import InputError, StorageError
from input_pipeline.images.augment import Augmentation, Draws
from input_pipeline.images.decoding import ImageLike, Pixels, Preprocessing
from input_pipeline.io.tf import cores, tensorflow
from input_pipeline.pairs import ImageSet, read_many

FEW = 512  # fewer images than this are decoded sooner than TensorFlow starts
CHUNK = 64  # the most images in a chunk
CHUNK_BYTES = 10 << 20  # the most that a chunk's pixels take
SMALL_FILE = 1 << 20  # bytes. A larger file is never read ahead.

# These errors say nothing about a file: the disk, the network or the process's limits are at fault.
_STORAGE_ERRORS = {errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE, errno.ENOMEM}

Indices = Int[np.ndarray, " n"]
File = str | bytes | None  # an image's path or content, or None if the source has neither at hand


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

    def read_files(indices: Indices) -> list[File]:
        return read_many(images, indices, SMALL_FILE)

    loader = _Loader(images.open, read_files, preprocessing, augmentation or Augmentation())
    # The decoders round differently, so the choice depends on the source and not on how much is left to load.
    suits_tf = len(images) >= FEW and preprocessing.interpolation in ("bilinear", "bicubic")
    return loader.load(requests, with_tf=suits_tf and tensorflow() is not None)


def load_images(images: Sequence[ImageLike], preprocessing: Preprocessing, batch_size: int) -> Iterator[Loaded]:
    """Loads a list of images in batches, of which the last may be short. This never imports TensorFlow."""

    def no_files(indices: Indices) -> list[File]:
        return [None] * len(indices)

    loader = _Loader(images.__getitem__, no_files, preprocessing, Augmentation())
    return loader.load(in_batches(np.arange(len(images)), batch_size), with_tf=False)


def in_batches(indices: Indices, batch_size: int) -> Iterator[Request]:
    """Splits indices into requests, of which the last may be short."""
    for first in range(0, len(indices), batch_size):
        yield Request(indices[first : first + batch_size])


@dataclasses.dataclass
class _Chunk:
    """Some consecutive rows of a batch. Each stage of the loader fills in more of them."""

    batch: Loaded
    first: int  # the batch's row at which the chunk starts
    indices: Indices
    draws: Draws
    decoded: Bool[np.ndarray, " n"]  # True for the rows that tf.data has decoded
    files: Sequence[File] = ()
    files_for_tf: Shaped[np.ndarray, "n 2"] = dataclasses.field(init=False)

    @property
    def pixels(self) -> UInt8[np.ndarray, "n size size 3"]:
        """A view of the chunk's rows in the batch."""
        return self.batch.pixels[self.first : self.first + len(self.indices)]

    @property
    def ends_its_batch(self) -> bool:
        return self.first + len(self.indices) == len(self.batch.pixels)


@dataclasses.dataclass
class _Loader:
    open_image: Callable[[int], ImageLike]
    read_files: Callable[[Indices], list[File]]
    preprocessing: Preprocessing
    augmentation: Augmentation

    def load(self, requests: Iterable[Request], with_tf: bool) -> Iterator[Loaded]:
        with contextlib.ExitStack() as stack:  # it closes tf.data before the pool that feeds it
            pool = ThreadPoolExecutor(cores())
            stack.callback(pool.shutdown, cancel_futures=True)
            chunks = self._split(requests)
            if with_tf:
                chunks = _map_ahead(pool, self._read_for_tf, chunks)
                chunks = stack.enter_context(contextlib.closing(self._decode_with_tf(chunks)))
                chunks = _map_ahead(pool, self._decode_with_pillow, chunks, whole_batch=True)
            else:
                chunks = _map_ahead(pool, self._read_and_decode, chunks, whole_batch=True)
            for chunk in chunks:
                if chunk.ends_its_batch:
                    yield chunk.batch

    def _split(self, requests: Iterable[Request]) -> Iterator[_Chunk]:
        """Cuts batches into chunks. They start small and grow, so that even a few images keep every core busy."""
        size = self.preprocessing.size
        largest = min(CHUNK, CHUNK_BYTES // (3 * size**2))
        images_per_growth = 4 * cores()
        seen = 0
        for indices, draws in requests:
            if draws is None:
                draws = np.empty((len(indices), 0))
            batch = Loaded(np.empty((len(indices), size, size, 3), np.uint8), [""] * len(indices))
            first = 0
            while first < len(indices):
                count = max(1, min(seen // images_per_growth, largest, len(indices) - first))
                rows = slice(first, first + count)
                yield _Chunk(batch, first, indices[rows], draws[rows], decoded=np.zeros(count, bool))
                first += count
                seen += count

    def _read_and_decode(self, chunk: _Chunk) -> None:
        chunk.files = self.read_files(chunk.indices)
        self._decode_with_pillow(chunk)

    def _read_for_tf(self, chunk: _Chunk) -> None:
        chunk.files = self.read_files(chunk.indices)
        chunk.files_for_tf = np.array([_path_and_content(file) for file in chunk.files], object)

    def _decode_with_tf(self, chunks: Iterator[_Chunk]) -> Generator[_Chunk]:
        from input_pipeline.images.tf_loader import decode_chunks

        tagged = ((chunk, chunk.files_for_tf, chunk.draws) for chunk in chunks)
        with contextlib.closing(decode_chunks(tagged, self.preprocessing, self.augmentation)) as results:
            for chunk, rows, pixels in results:
                chunk.pixels[rows] = pixels
                chunk.decoded[rows] = True
                yield chunk

    def _decode_with_pillow(self, chunk: _Chunk) -> None:
        """Decodes the rows that tf.data has not. An unreadable one becomes black, and gets its fault."""
        for row in np.flatnonzero(~chunk.decoded).tolist():
            try:
                chunk.pixels[row] = self._decode_row(chunk, row)
            except InputError as error:
                _raise_if_storage_failed(error)
                chunk.pixels[row] = 0
                chunk.batch.faults[chunk.first + row] = str(error)

    def _decode_row(self, chunk: _Chunk, row: int) -> Pixels:
        file = chunk.files[row]
        if isinstance(file, bytes):
            with contextlib.suppress(InputError):  # bytes have no name, so the fault is met again below
                return self.augmentation(file, self.preprocessing, chunk.draws[row])
        image = self.open_image(int(chunk.indices[row]))
        return self.augmentation(image, self.preprocessing, chunk.draws[row])


def _map_ahead(
    pool: ThreadPoolExecutor, work: Callable[[_Chunk], None], chunks: Iterable[_Chunk], whole_batch: bool = False
) -> Iterator[_Chunk]:
    """Runs `work` on each chunk in the pool, and yields the chunks in order.

    Two chunks for each core are kept in the pool. With `whole_batch`, so are at least a batch's rows.
    """
    running: collections.deque[tuple[Future[None], _Chunk]] = collections.deque()
    least_chunks = 2 * cores()
    rows_running = 0
    for chunk in chunks:
        running.append((pool.submit(work, chunk), chunk))
        rows_running += len(chunk.indices)
        least_rows = len(chunk.batch.pixels) if whole_batch else 0
        while len(running) > least_chunks:
            future, oldest = running[0]
            if rows_running - len(oldest.indices) < least_rows:
                break
            running.popleft()
            rows_running -= len(oldest.indices)
            future.result()
            yield oldest
    while running:
        future, oldest = running.popleft()
        future.result()
        yield oldest


def _path_and_content(file: File) -> tuple[bytes, bytes]:
    """Returns a file as tf.data takes it. With both parts empty, tf.data leaves the image to Pillow."""
    if isinstance(file, bytes):
        return b"", file
    if file is not None:
        with contextlib.suppress(OSError, ValueError):  # Pillow will say what is wrong
            path = os.fsencode(file)
            if 0 < os.stat(path).st_size <= SMALL_FILE:  # TensorFlow reads a file whole
                return path, b""
    return b"", b""


def _raise_if_storage_failed(error: InputError) -> None:
    """Stops at a failure that is not the image's own. Counting it as unreadable would leave a sound image out."""
    if isinstance(error, StorageError):
        raise error
    cause = error.__context__
    if isinstance(cause, StorageError):
        raise cause
    if isinstance(cause, OSError) and cause.errno in _STORAGE_ERRORS:
        raise StorageError(f"{error}. The image may be sound: run the command again once it can be read.") from None
