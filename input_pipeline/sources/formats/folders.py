"""Folders of images, with a .txt beside each or with one table of metadata."""

import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from input_pipeline.errors import StorageError
from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.io import files
from input_pipeline.pairs import Pairs, image_names, strings
from input_pipeline.sources import records, splits
from input_pipeline.sources.members import MAX_TEXT, Members
from input_pipeline.sources.records import Record
from input_pipeline.sources.table import Options


def has_sidecars(names: Iterable[str], options: Options) -> bool:
    """True if any image has a text file of its own name."""
    members: Members[str] = Members(options)
    parts = [members.split(posixpath.basename(name)) for name in names]
    images = {stem for stem, suffix in parts if members.is_image(suffix)}
    return any(stem in images for stem, suffix in parts if members.is_text(suffix))


def tables_in(names: Iterable[str]) -> list[str]:
    """The files that may hold a folder's captions, where it has neither a metadata.csv nor a text for each image."""
    suffixes = (".csv", ".tsv", ".jsonl", ".json", ".txt", ".parquet")
    return [name for name in names if name.lower().endswith(suffixes) and not re.search("(?i)readme|licen[cs]e", name)]


def read_sidecars(source: str, root: Path, names: Sequence[str], options: Options) -> Pairs:
    """Images with a text file each, beside them or, as in images/ and captions/, in a folder of its own."""
    members: Members[str] = Members(options)

    def record(entry: tuple[str, Any]) -> Record:
        if (stem := entry[0]) != stem.encode(errors="replace").decode():
            return Record(stem, None, {}, "its name is not UTF-8")
        try:
            return members.record(
                *entry, records.place_of_file, lambda name: files.read_range(root / name, 0, MAX_TEXT + 1)
            )
        except StorageError:
            raise
        except OSError as error:
            return Record(stem, None, {}, error.strerror or str(error))

    def in_parallel() -> Iterator[Record]:
        with ThreadPoolExecutor(32) as pool:
            while chunk := list(itertools.islice(samples, 4096)):
                yield from pool.map(record, chunk)

    # Nobody misses the image of img2dataset's statistics.
    names = [name for name in names if not name.endswith("_stats.json")]
    samples = members.samples(_side_by_side(members, names))
    pairs = records.read_loose(source, root, in_parallel() if files.is_remote(root) else map(record, samples), options)
    named = image_names(pairs.pictures)
    by_path = splits.of_paths(named, options.split, within=not splits.is_training(root))
    if pairs.splits is None and not splits.is_training(root):
        splits.refuse_unclear(source, set(map(posixpath.dirname, strings(named))), by_path, options)
    return splits.select(source, pairs, options, by_path)


def _side_by_side(members: Members[str], names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each file under the name that pairs it. If no text is beside an image, captions/1.txt counts as images/1.txt."""

    def loosely(stem: str) -> tuple[str | None, str]:
        return splits.role_of(posixpath.dirname(stem)), posixpath.basename(stem)

    parts = list(map(members.split, names))
    stems = {stem for stem, suffix in parts if members.is_image(suffix)}
    homes: dict[tuple[str | None, str], str | None] = {}
    if not any(stem in stems for stem, suffix in parts if members.is_text(suffix)):
        for stem in stems:
            homes[loosely(stem)] = None if loosely(stem) in homes else stem
    for name, (stem, suffix) in zip(names, parts, strict=True):
        home = homes.get(loosely(stem)) if homes and members.is_text(suffix) else None
        yield f"{home}.{suffix}" if home else name, name


def report_unlisted(source: str, base: Path, names: Sequence[str], pairs: Pairs) -> None:
    """Names the images of a folder that its table leaves without a caption."""
    prefix = f"{base.absolute()}/"
    listed = {pairs.pictures.name(index).removeprefix(prefix) for index in range(len(pairs.pictures))}
    if listed.isdisjoint(names):  # they were found under other names
        return
    left_out = records.LeftOut(source)
    for name in names:
        if name.lower().endswith(SUFFIXES) and name not in listed:
            left_out.add(name, "no caption")
    left_out.report()
