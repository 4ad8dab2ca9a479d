"""Which pairs are a lane's. Shards are dealt out in turn, and so are blocks of a table's rows.

Any other source is read whole, and then cut into equal runs of images.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.io.disk_cache import DiskCache
from input_pipeline.lanes import Lane
from input_pipeline.pairs import Pairs

if TYPE_CHECKING:
    from input_pipeline.sources.table import Options

# These decide the batches of runs that have started: never change them.
MANY_SHARDS = 512
MANY_ROWS = 2_000_000
BLOCK = 1024  # rows

ROWS_VERSION = 2  # part of the name of a lane's kept rows, so that older ones are never opened

Shard = TypeVar("Shard")


class Large(NamedTuple):
    """A source that has been found but not read, and of which a lane can be read alone."""

    read: Callable[["Options"], "Pairs | Large"]
    options: "Options"

    def pairs(self, lane: Lane | None) -> Pairs:
        pairs = self.read(dataclasses.replace(self.options, lazy=False, lane=lane))
        assert isinstance(pairs, Pairs)
        return pairs


def is_long(table: Path) -> bool:
    """True for a table of many rows, going by the lines in its first megabyte."""
    start = files.read_range(table, 0, 1 << 20)
    return start.count(b"\n") * files.stamp(table).size >= MANY_ROWS * max(1, len(start))


def pairs_of(source: Pairs | Large, lane: Lane) -> Pairs:
    count = lane.lanes.count
    if isinstance(source, Large):
        return source.pairs(lane if count > 1 else None)
    if count == 1:
        return source
    _check(source.pictures.unreadable.source, len(source.pictures), "images", count)
    return source.filter(source.picture.astype(np.int64) * count // len(source.pictures) == lane.number)


def shards_of(source: str, shards: Sequence[Shard], lane: Lane | None) -> Sequence[Shard]:
    if lane is None:
        return shards
    _check(source, len(shards), "shards", lane.lanes.count)
    return shards[lane.number :: lane.lanes.count]


def rows_of(table: Path, chunks: Iterable[pa.Table], schema: pa.Schema, options: "Options") -> Iterable[pa.Table]:
    """The rows of `options.lane`. One pass over `chunks` keeps those of all this host's lanes, each in a file."""
    if (lane := options.lane) is None:
        return chunks
    kept, count = DiskCache(lane.lanes.kept) if lane.lanes.kept else DiskCache.indexes(None), lane.lanes.count
    version = (str(table) if files.is_remote(table) else os.path.realpath(table), *files.stamp(table))
    key = ("rows", ROWS_VERSION, version, options.for_index(), count)
    if not kept.find((*key, lane.number)):
        with contextlib.ExitStack() as stack:
            writers = {
                number: stack.enter_context(pa.ipc.new_file(stack.enter_context(kept.writing((*key, number))), schema))
                for number in {lane.number, *(each.number for each in lane.lanes.mine)}
            }
            for chunk, block in _blocks(chunks):
                for number in writers.keys() & set(np.unique(block % count).tolist()):
                    writers[number].write_table(chunk.filter(block % count == number))
    rows = pa.ipc.open_file(pa.memory_map(str(kept.find((*key, lane.number))))).read_all()
    return (rows[first : first + 64 * BLOCK].combine_chunks() for first in range(0, len(rows), 64 * BLOCK))


def _blocks(chunks: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Each row's block. Neighbouring rows of one image stay together."""
    done, start, name = 0, 0, None
    for chunk in filter(len, chunks):
        names = chunk["image"].combine_chunks()
        new = np.append(names[0] != name, pc.not_equal(names[1:], names[:-1]).to_numpy(zero_copy_only=False))
        starts = np.maximum.accumulate(np.where(new, done + np.arange(len(chunk)), start))
        yield chunk, starts // BLOCK
        done, start, name = done + len(chunk), starts[-1], names[-1]


def _check(source: str, has: int, what: str, lanes: int) -> None:
    if has < lanes:
        raise InputError(f"{source} has {has:,} {what}, too few for {lanes} lanes. Lower --config.data.lanes.")
