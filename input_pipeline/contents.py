"""A hash of each image's content, which is the same under any name, in any folder and in any shard.

An image in a shard or in memory has that hash as its identity. The identity of a file is made of its path, size and
time instead, so a file is read once, and its hash is cached under that identity.
"""

import hashlib
import os
import stat
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import UInt64
from tqdm import tqdm

from input_pipeline.embeddings.external import ExternalEmbeddings
from input_pipeline.embeddings.identities import Identities, Index
from input_pipeline.errors import InputError, StorageError
from input_pipeline.io.disk_cache import DiskCache
from input_pipeline.lanes import Lane
from input_pipeline.pairs import ImageFiles, ImageSet, Indices, Selected
from input_pipeline.sources.image_files import BucketFiles
from input_pipeline.sources.mixture import Joined

# The first 128 bits of the SHA-256 of an image's bytes, or zeros if they cannot be read. Splits and models store them.
Contents = UInt64[np.ndarray, "images 2"]

IMAGE_OF = "an image of "  # and then a field: what a workdir calls the `digest` of that field's images

THREADS = 16  # that read files
FILES_A_TASK = 64


def of(images: ImageSet, chosen: Indices | None = None, lane: Lane | None = None) -> Contents:
    """Returns the content hashes of the `chosen` images, by default of all.

    Args:
        images: Any source, or a selection or mixture of sources.
        chosen: Numbers in `images`.
        lane: The lane that the images are of. Each lane has its own cache, with a copy in the run's workdir.
    """
    if chosen is None:
        chosen = np.arange(len(images))
    hashes = images.identities[chosen]
    for source, places, numbers in by_source(images, chosen):
        if isinstance(source, ImageFiles | BucketFiles):
            hashes[places] = _of_files(source, numbers, hashes[places], lane)
        elif isinstance(source, ExternalEmbeddings):
            hashes[places] = _of_embeddings(source, numbers)
    return hashes


def digest(hashes: Contents) -> str:
    """Returns a digest that changes when any of the images is replaced, but not when they are moved or touched."""
    return hashlib.sha256(np.ascontiguousarray(hashes, "<u8").data).hexdigest()[:32]


def by_source(images: ImageSet, chosen: Indices) -> Iterator[tuple[ImageSet, Indices, Indices]]:
    """Yields each source behind a selection or mixture, its images' places in `chosen`, and their numbers in it."""
    if isinstance(images, Selected):
        yield from by_source(images.wrapped[0], images.chosen[chosen])
    elif isinstance(images, Joined):
        owner = np.searchsorted(images.starts, chosen, side="right") - 1
        for part in np.unique(owner).tolist():
            rows = np.flatnonzero(owner == part)
            for source, places, numbers in by_source(images.wrapped[part], chosen[rows] - images.starts[part]):
                yield source, rows[places], numbers
    else:
        yield images, np.arange(len(chosen)), chosen


def _of_embeddings(source: ExternalEmbeddings, numbers: Indices) -> Contents:
    digests = bytearray()
    for number in numbers.tolist():
        digests += hashlib.sha256(source.content(number)).digest()[:16]
    return _as_contents(digests)


def _of_files(
    source: ImageFiles | BucketFiles, numbers: Indices, identities: Identities, lane: Lane | None
) -> Contents:
    """Looks the files up in the cache of their folder, and reads those that it lacks."""
    cache, key = DiskCache.indexes(None), ("contents", source.base, "")
    if lane is not None and lane.lanes.count > 1:
        cache, key = DiskCache.indexes(lane.lanes.cache), ("contents", source.base, lane.tag)
    table = cache.arrays(key, lambda: [np.zeros(0, np.uint64)])[0].reshape(-1, 4)  # an identity, then a content hash
    rows = Index(np.ascontiguousarray(table[:, :2])).find(identities)
    hashes = np.zeros_like(identities)
    hashes[rows >= 0] = table[rows[rows >= 0], 2:]

    unknown = np.flatnonzero((rows < 0) & identities.any(axis=1))
    try:
        _read_into(hashes, unknown, source, numbers)
    finally:  # what has been read is cached even after Ctrl-C
        new = unknown[hashes[unknown].any(axis=1)]
        if len(new):
            longer = np.concatenate([table, np.hstack([identities[new], hashes[new]])])
            cache.replace(key, [longer.ravel()])
    return hashes


def _read_into(hashes: Contents, places: Indices, source: ImageFiles | BucketFiles, numbers: Indices) -> None:
    def read(some: Indices) -> int:
        hashes[some] = _as_contents(b"".join(_read(source, number) for number in numbers[some].tolist()))
        return len(some)

    tasks = [places[first : first + FILES_A_TASK] for first in range(0, len(places), FILES_A_TASK)]
    pool = ThreadPoolExecutor(THREADS)
    try:
        with tqdm(desc="Hashing", total=len(places), leave=False, unit=" images", disable=None, delay=2) as bar:
            for count in pool.map(read, tasks):
                bar.update(count)
    finally:
        pool.shutdown(cancel_futures=True)


def _read(source: ImageFiles | BucketFiles, number: int) -> bytes:
    """A file that cannot be read gets zeros. It is reported by whatever decodes it."""
    try:
        if isinstance(source, BucketFiles):
            return hashlib.sha256(source.open(number).getvalue()).digest()[:16]
        path = source.open(number)
        if not stat.S_ISREG(os.stat(path).st_mode):  # a pipe would never end
            return bytes(16)
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[:16]
    except StorageError:
        raise
    except (OSError, InputError):
        return bytes(16)


def _as_contents(digests: bytes | bytearray) -> Contents:
    return np.frombuffer(digests, "<u8").reshape(-1, 2)
