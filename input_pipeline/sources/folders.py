"""Folders of images, with a .txt beside each or with one table of metadata."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa

from input_pipeline.dataset import Pairs
from input_pipeline.errors import BucketError
from input_pipeline.images import SUFFIXES
from input_pipeline.io import files
from input_pipeline.sources.common import records
from input_pipeline.sources.common.loose import image_files
from input_pipeline.sources.common.members import MAX_TEXT, Members
from input_pipeline.sources.common.records import Place, Record
from input_pipeline.sources.common.table import Options


def loose_record(name: str, fields: Mapping[str, Any]) -> Record:
    """A record whose image is a file of its own, known by its name."""
    return Record(name, _place(name), records.flatten(fields))


def read_loose(source: str, base: Path, found: Iterable[Record], options: Options) -> Pairs:
    indexes = (("", pa.Table.from_batches([batch])) for batch in records.index(files.path(source), found, options))
    return records.gather(
        source, indexes, options, lambda names, _: image_files(source, base, names, options.max_unreadable)
    )


def read_sidecars(source: str, root: Path, names: Sequence[str], options: Options) -> Pairs:
    members: Members[str] = Members(options)

    def record(entry: tuple[str, Any]) -> Record:
        if (stem := entry[0]) != stem.encode(errors="replace").decode():
            return Record(stem, None, {}, "its name is not UTF-8")
        try:
            return members.record(*entry, _place, lambda name: files.read_range(root / name, 0, MAX_TEXT + 1))
        except BucketError:
            raise
        except OSError as error:
            return Record(stem, None, {}, error.strerror or str(error))

    def in_parallel() -> Iterator[Record]:
        with ThreadPoolExecutor(32) as pool:
            while chunk := list(itertools.islice(samples, 4096)):
                yield from pool.map(record, chunk)

    # Nobody misses the image of img2dataset's statistics.
    samples = members.samples((name, name) for name in names if not name.endswith("_stats.json"))
    if not files.is_remote(root):
        return read_loose(source, root, map(record, samples), options)
    return read_loose(source, root, in_parallel(), options)


def report_unlisted(source: str, base: Path, names: Iterable[str], pairs: Pairs) -> None:
    """Names the images of a folder that its table leaves without a caption."""
    prefix = f"{base.absolute()}/"
    listed = {pairs.images.name(index).removeprefix(prefix) for index in range(len(pairs.images))}
    left_out = records.LeftOut(source)
    for name in names:
        if name.lower().endswith(SUFFIXES) and name not in listed:
            left_out.add(name, "no caption")
    left_out.report()


def _place(name: str) -> Place:
    return Place.of(os.fsencode(name))
