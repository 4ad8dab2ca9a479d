"""Folders of images, with a .txt beside each or with one table of metadata."""

import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from input_pipeline.errors import StorageError
from input_pipeline.io import files
from input_pipeline.sources import batch, splits
from input_pipeline.sources.batch import NOWHERE, UNREADABLE, Record
from input_pipeline.sources.formats import workbook
from input_pipeline.sources.formats.members import MAX_TEXT, Member, Members
from input_pipeline.sources.options import Options
from input_pipeline.sources.tables import Table


def has_sidecars(names: Iterable[str], options: Options) -> bool:
    """True if any image has a text file of its own name: red.txt or red.jpg.txt."""
    members: Members[str] = Members(options)
    parts = [members.split(posixpath.basename(name)) for name in names]
    images = {name for stem, suffix in parts if members.is_image(suffix) for name in (stem, f"{stem}.{suffix}")}
    texts = (stem for stem, suffix in parts if members.is_text(suffix))
    return any(stem in images or ".".join(members.split(stem)) in images for stem in texts)


def tables_in(names: Iterable[str]) -> list[str]:
    """Lists the files that may hold a folder's captions, where it has neither a metadata.csv nor a text an image."""
    suffixes = (".csv", ".tsv", ".jsonl", ".json", ".txt", ".parquet")
    names = [name for name in names if not re.search(r"(?i)readme|licen[cs]e|~\$", name)]  # ~$ is Excel's lock file
    workbooks = [name for name in names if name.lower().rpartition(".")[2] in workbook.SUFFIXES]
    return [name for name in names if name.lower().endswith(suffixes)] or workbooks


def table(root: Path, names: Sequence[str]) -> Table:
    """Images with a text file each, beside them or, as in images/ and captions/, in a folder of its own."""
    return Table(root, lambda options: batch.of_records(enumerate(_records(root, names, options)), options), "")


def _records(root: Path, names: Sequence[str], options: Options) -> Iterator[Record]:
    members: Members[str] = Members(options)

    def read(name: str) -> bytes:
        return files.read_range(root / name, 0, MAX_TEXT + 1)

    def record(sample: list[Member[str]]) -> Record:
        stem = sample[0].stem
        if stem != stem.encode(errors="replace").decode():
            return Record({}, stem, fault="its name is not UTF-8")
        try:
            return members.record(sample, read, lambda _: NOWHERE)
        except StorageError:
            raise
        except OSError as error:
            return Record({}, stem, fault=f"{UNREADABLE}: {error.strerror or error}")

    # img2dataset's statistics are not the text of a missing image.
    samples = members.samples(_side_by_side(members, [name for name in names if not name.endswith("_stats.json")]))
    if options.only == "image":
        samples = _each_image_alone(members, samples)
    if not files.is_remote(root):
        yield from map(record, samples)
        return
    with ThreadPoolExecutor(32) as pool:
        while chunk := list(itertools.islice(samples, 4096)):
            yield from pool.map(record, chunk)


def _each_image_alone(members: Members[str], samples: Iterable[list[Member[str]]]) -> Iterator[list[Member[str]]]:
    """Where no caption is to be paired, 1.jpg and 1.png are simply two images."""
    for sample in samples:
        images = [member for member in sample if members.is_image(member.suffix)]
        texts = [member for member in sample if member not in images]
        yield from [[image, *texts] for image in images] or [sample]


def _side_by_side(members: Members[str], names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields the name that pairs each file, and its real name.

    If no text is beside an image, captions/1.txt counts as images/1.txt.
    """

    def split_and_name(stem: str) -> tuple[str | None, str]:
        return splits.role_of(posixpath.dirname(stem)), posixpath.basename(stem)

    parts = [members.split(name) for name in names]
    image_stems = {stem for stem, suffix in parts if members.is_image(suffix)}
    images_by_name: dict[tuple[str | None, str], list[str]] = {}
    if not any(stem in image_stems for stem, suffix in parts if members.is_text(suffix)):
        for stem in image_stems:
            images_by_name.setdefault(split_and_name(stem), []).append(stem)
    for name, (stem, suffix) in zip(names, parts, strict=True):
        images = images_by_name.get(split_and_name(stem), []) if images_by_name and members.is_text(suffix) else []
        yield f"{images[0]}.{suffix}" if len(images) == 1 else name, name
