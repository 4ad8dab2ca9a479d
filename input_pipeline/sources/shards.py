"""Files that hold many images. One pass over each makes its index; after that, any image can be read alone."""

import abc
import contextlib
import dataclasses
import functools
import hashlib
import io
import logging
import os
import posixpath
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from input_pipeline.embeddings.store import Identities
from input_pipeline.errors import InputError, StorageError
from input_pipeline.io import files
from input_pipeline.io.cache import Cache, shared
from input_pipeline.io.disk_cache import DiskCache
from input_pipeline.pairs import Indices, NamedImages, Pairs
from input_pipeline.sources import dividing, records
from input_pipeline.sources.image_files import NamedBytes
from input_pipeline.sources.records import Record
from input_pipeline.sources.table import Options

log = logging.getLogger(__name__)

INDEX_VERSION = 3  # part of an index's name, so that an older one is never opened
CHUNK = 32 << 20  # bytes that one request fetches
MAX_IMAGE = 1 << 30  # bytes
MAX_SHARDS = 1_000_000  # every host lists them all
THREADS = 8


class DamagedError(Exception):
    """Ends the pass over a shard. The records before it count."""


class Shard(abc.ABC):
    tokenize_in_graph = False

    def __init__(self, path: Path, stamp: files.Stamp, rows: slice = slice(None)) -> None:
        self.path, self.stamp, self.rows = path, stamp, rows
        self.remote = files.is_remote(path)
        self.name = str(path).removeprefix("gs://") if self.remote else os.path.abspath(path)

    @functools.cached_property
    def key(self) -> tuple[str, int, int]:
        return (str(self.path) if self.remote else os.path.realpath(self.path), *self.stamp)

    @abc.abstractmethod
    def records(self, options: Options) -> Iterator[Record]: ...

    @property
    def streamed(self) -> bool:
        """Whether images come through the cache, and so are cheap only together with their neighbours."""
        return self.remote

    @functools.cached_property
    def cache(self) -> Cache:
        return shared()

    def image(self, part: int, start: int, size: int, options: Options) -> bytes:
        return self.read(start, size)

    def read(self, start: int, size: int) -> bytes:
        if not self.remote:
            return files.read_range(self.path, start, size)
        end, pieces = min(start + size, self.stamp.size), []
        while start < end:
            first = start - start % CHUNK
            pieces.append(self._from_chunk(first, start - first, min(end, first + CHUNK) - start))
            start = first + CHUNK
        return b"".join(pieces)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Reader(self), 1 << 20) if self.remote else self.path.open("rb", 1 << 20)

    def _from_chunk(self, first: int, start: int, size: int) -> bytes:
        def fetch(file: IO[bytes]) -> None:
            file.write(files.read_range(self.path, first, min(CHUNK, self.stamp.size - first)))

        return self.cache.read((self.key, first, CHUNK), fetch, start, size)


class _Reader(io.RawIOBase):
    def __init__(self, shard: Shard) -> None:
        self.shard, self.position = shard, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.shard.stamp.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        data = self.shard.read(self.position, len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


class ShardImages(NamedImages):
    AHEAD = 4096  # images

    def __init__(
        self, source: str, shards: Sequence[Shard], names: pa.Array, places: np.ndarray, options: Options
    ) -> None:
        super().__init__(source, names, options.max_unreadable)
        self.shards, self.places, self.options = shards, places, options
        self.streamed = any(shard.streamed for shard in shards)
        self._fetcher = ThreadPoolExecutor(THREADS)
        self._last = self._streak = 0

    @property
    def identities(self) -> Identities:
        """Hashes of the content, so a store outlives a copy of the shards to a bucket or into another format."""
        return np.ascontiguousarray(self.places["digest"])

    def open(self, index: int) -> NamedBytes:
        if self.streamed:
            self._read_ahead(int(index))
        try:
            image = self._bytes(index)
        except StorageError:
            raise
        except (OSError, DamagedError) as error:
            raise InputError(f"{self.name(index)}: {getattr(error, 'strerror', None) or error}") from None
        # A shard that was written anew could hold another image in this place.
        if records.Place.of(image).digest != self.places["digest"][index].tobytes():
            raise InputError(f"{self.name(index)}: its shard changed after it was opened")
        if self.streamed:
            self.shards[0].cache.count_image(len(image))
        return NamedBytes(image, self.name(index))

    def read_many(self, indices: Indices, limit: int) -> list[str | bytes | None]:
        found: list[str | bytes | None] = [None] * len(indices)
        places, opened = self.places[indices], {}
        wanted = zip(*(places[field].tolist() for field in ("shard", "part", "start", "size")), strict=True)
        digests = places["digest"].tobytes()
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, DamagedError):  # `open` meets it again
            for row, (number, part, start, size) in enumerate(wanted):
                if size > limit:
                    continue
                if (shard := self.shards[number]).streamed:
                    self._read_ahead(int(indices[row]))
                    shard.cache.count_image(size)
                if shard.streamed or type(shard).image is not Shard.image:
                    image = shard.image(part, start, size, self.options)
                else:
                    if number not in opened:
                        opened[number] = os.open(shard.name, os.O_RDONLY)
                        stack.callback(os.close, opened[number])
                    image = os.pread(opened[number], size, start)
                if hashlib.sha256(image).digest()[:16] == digests[16 * row : 16 * row + 16]:
                    found[row] = image
        return found

    def _bytes(self, index: int) -> bytes:
        shard, part, start, size, _ = self.places[index].item()
        return self.shards[shard].image(part, start, size, self.options)

    def _read_ahead(self, index: int) -> None:
        """While images are read in rising order, as for embedding, fetches the pieces that come next."""
        self._streak = self._streak + 1 if abs(index - self._last) < 4096 else 0  # threads blur the order
        self._last = index
        if self._streak % 512 == 511:
            for later in range(index, min(index + self.AHEAD, len(self)), 128):
                self._fetcher.submit(self._bytes, later)


def read(source: str, shards: Sequence[Shard], options: Options) -> Pairs:
    if len(shards) > MAX_SHARDS:
        raise InputError(f"{source} names over the limit of {MAX_SHARDS:,} shards.")
    root = posixpath.commonpath(list({posixpath.dirname(shard.name) for shard in shards}))
    shards = dividing.shards_of(source, shards, options.lane)
    indexes = _indexes(shards, options)
    damage = [f"{shard.path} {index.damage}" for shard, index in zip(shards, indexes, strict=True) if index.damage]
    if damage and not any(index.records for index in indexes):
        raise InputError(f"{damage[0]}.")
    for message in damage:
        log.warning("%s. Its remainder is left out.", message)
    pairs = records.gather(
        source,
        (  # one at a time, since a process may map only so many files
            (f"{shard.name[len(root) :].lstrip('/')}/", _open(index.path).read_all()[shard.rows])
            for shard, index in zip(shards, indexes, strict=True)
        ),
        options,
        lambda names, places: ShardImages(source, shards, names, places, options),
    )
    return dataclasses.replace(pairs, in_graph=shards[0].tokenize_in_graph)


class _Index(NamedTuple):
    path: Path
    records: int
    damage: str


def _indexes(shards: Sequence[Shard], options: Options) -> list[_Index]:
    kept, settings = DiskCache.indexes(options.lane.lanes.kept if options.lane else None), options.for_index()

    def load(shard: Shard) -> _Index:
        key = (INDEX_VERSION, type(shard).__name__, shard.key, settings)
        while not (path := kept.find(key)):
            with kept.writing(key) as file:
                _write_index(file, shard, options)
        reader = _open(path)
        last = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
        count, damage = len(reader.read_all()), last.custom_metadata["damage"].decode()
        short = count < (shard.rows.stop or 0)  # TFDS knows how many there should be
        return _Index(path, count, damage or (f"is cut off after {count:,} records" if short else ""))

    # Hosts that share the folder start at different shards, and find each other's work done.
    order = random.SystemRandom().sample(list(shards), len(shards))
    pool = ThreadPoolExecutor(THREADS)
    try:
        loaded = tqdm(pool.map(load, order), "Indexing", len(order), leave=False, unit=" shards", disable=None, delay=2)
        found = dict(zip(order, loaded, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
    return [found[shard] for shard in shards]


def _open(index: Path) -> pa.ipc.RecordBatchFileReader:
    return pa.ipc.open_file(pa.memory_map(str(index)))


def _write_index(file: IO[bytes], shard: Shard, options: Options) -> None:
    damage = ""

    def until_damage() -> Iterator[Record]:
        nonlocal damage
        try:
            yield from shard.records(options)
        except DamagedError as error:
            damage = str(error)
        except StorageError:
            raise
        except OSError as error:
            raise InputError(f"{shard.path} cannot be read: {error.strerror or error}.") from None

    with pa.ipc.new_file(file, records.INDEX) as writer:
        for batch in records.index(shard.path, until_damage(), options):
            writer.write_batch(batch)
        writer.write_batch(pa.RecordBatch.from_pylist([], records.INDEX), custom_metadata={"damage": damage})
