"""CLIP_benchmark's layout: classnames.txt or dataset_type.txt, and numbered tars in a folder for each split."""

import dataclasses
from pathlib import Path

import pyarrow.compute as pc

from input_pipeline.dataset import Classes, Pairs
from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.sources.common import shards
from input_pipeline.sources.common.labels import classes_of, label_options
from input_pipeline.sources.common.table import Options
from input_pipeline.sources.tar import Tar


def kind(root: Path) -> str | None:
    """classification, retrieval or multilabel. None for a folder in another layout."""
    if (root / "dataset_type.txt").exists():
        return "".join(_lines(root / "dataset_type.txt")).lower()
    return "classification" if (root / "classnames.txt").exists() else None


def read(source: str, root: Path, split: str | None, options: Options) -> Pairs:
    if (found := kind(root)) != "retrieval" and options.only != "image":
        raise InputError(f"{source} is a set for {found}, and has no captions.")
    pairs = shards.read(source, _shards(root, split), options)
    if options.only == "image":
        return pairs
    lines = pc.split_pattern(pairs.captions, "\n")  # a caption a line
    captions = pc.utf8_trim_whitespace(lines.flatten())
    written = pc.not_equal(captions, "")
    pair = pc.list_parent_indices(lines).filter(written).to_numpy()
    beside = {name: column.take(pair) for name in ("ids", "languages") if (column := getattr(pairs, name))}
    return dataclasses.replace(pairs, image=pairs.image[pair], captions=captions.filter(written), **beside)


def read_classes(source: str, root: Path, split: str | None, max_unreadable: float) -> Classes:
    if (found := kind(root)) != "classification":
        raise InputError(f"{source} is a set for {found}, and gives no single class for a picture.")
    pairs = shards.read(source, _shards(root, split), label_options("cls", max_unreadable))
    return classes_of(source, pairs, _lines(root / "classnames.txt"))


def _shards(root: Path, split: str | None) -> list[Tar]:
    folder = root / (split or "test")
    count, stamps = "".join(_lines(folder / "nshards.txt")), files.listing(folder, recursive=False)
    if not count.isdecimal() or not int(count):
        raise InputError(f"{folder / 'nshards.txt'} must hold the number of shards.")
    found = []
    for name in (f"{number}.tar" for number in range(int(count))):
        if name not in stamps:
            raise InputError(f"{folder / name} does not exist, although nshards.txt counts {count} shards.")
        found.append(Tar(folder / name, stamps[name]))
    return found


def _lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in files.read_bytes(path).decode("utf-8-sig").rstrip().splitlines()]
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text.") from None
