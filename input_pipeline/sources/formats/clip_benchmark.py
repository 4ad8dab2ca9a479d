"""CLIP_benchmark's layout: classnames.txt or dataset_type.txt, and numbered tars in a folder for each split."""

from pathlib import Path

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.pairs import Classes, Pairs
from input_pipeline.sources import captions, shards, splits
from input_pipeline.sources.formats.tar import Tar
from input_pipeline.sources.labels import classes_of, label_options
from input_pipeline.sources.table import Options

COUNT = "nshards.txt"


def kind(root: Path) -> str | None:
    """classification, retrieval or multilabel. None for a folder in another layout."""
    if (root / "dataset_type.txt").exists():
        return "".join(_lines(root / "dataset_type.txt")).lower()
    return "classification" if (root / "classnames.txt").exists() else None


def fits(root: Path) -> bool:
    return bool(kind(root)) and any(root.glob(f"*/{COUNT}"))


def read(source: str, root: Path, options: Options) -> Pairs:
    if (found := kind(root)) != "retrieval" and options.only != "image":
        raise InputError(f"{source} is a set for {found}, and has no captions.")
    names = sorted(path.parent.name for path in root.glob(f"*/{COUNT}"))
    # The benchmark scores the test split, also where there is a validation split.
    tested = "test" in names and not options.split and (options.evaluation or options.only)
    chosen = ["test"] if tested else splits.choose(source, names, options, certain=True)
    pairs = shards.read(source, [shard for split in chosen for shard in _shards(root, split)], options)
    return captions.lines_apart(source, pairs)


def read_classes(source: str, root: Path, split: str | None, max_unreadable: float) -> Classes:
    if (found := kind(root)) != "classification":
        raise InputError(f"{source} is a set for {found}, and gives no single class for an image.")
    pairs = shards.read(source, _shards(root, split), label_options("cls", max_unreadable))
    return classes_of(source, pairs, _lines(root / "classnames.txt"))


def _shards(root: Path, split: str | None) -> list[Tar]:
    folder = root / (split or "test")
    count, stamps = "".join(_lines(folder / COUNT)), files.listing(folder, recursive=False)
    if not count.isdecimal() or not int(count):
        raise InputError(f"{folder / COUNT} must hold the number of shards.")
    found = []
    for name in (f"{number}.tar" for number in range(min(int(count[:9]), len(stamps) + 1))):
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
