"""One module a format. A source's format is told from its path, unless it is forced."""

import dataclasses
import posixpath
from collections.abc import Callable
from pathlib import Path

from input_pipeline.dataset import Classes, Pairs
from input_pipeline.errors import BucketError, InputError
from input_pipeline.io import files
from input_pipeline.sources import (
    class_folders,
    clip_benchmark,
    coco,
    delimited,
    demo,
    embeddings,
    folders,
    json_lines,
    memory,
    parquet,
    tfds,
)
from input_pipeline.sources.common import locate, shards
from input_pipeline.sources.common.loose import visible
from input_pipeline.sources.common.table import Options
from input_pipeline.sources.examples import ArrayRecord, TFRecord
from input_pipeline.sources.registry import SOURCES, register_source
from input_pipeline.sources.tar import GzippedTar, Tar

__all__ = ["Options", "read_classes", "read_pairs", "register_source"]

TABLES: dict[str, Callable[[Path, Options], Pairs]] = {
    "csv": delimited.read,
    "tsv": delimited.read,
    "txt": delimited.read,
    "jsonl": json_lines.read,
    "ndjson": json_lines.read,
    "npy": embeddings.read,
}
METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")


def read_pairs(source: str, options: Options) -> Pairs:
    if source.startswith(demo.PREFIX):
        return demo.read(source)
    data = (SOURCES[options.format] if options.format else _read_path)(source, options)
    return memory.read(data, options, source)


def _read_path(source: str, options: Options) -> Pairs:
    try:
        path, split = _resolve(source, options.format)
        if locate.is_pattern(source) and not split and not path.exists():
            return _read_shards(source, locate.expand(source), options)
        if not path.exists():
            raise InputError(f"{source} does not exist.")
        return (_read_folder if path.is_dir() else _read_file)(source, path, split, options)
    except BucketError:
        raise
    except OSError as error:
        raise InputError(f"{error.filename or source} cannot be read: {error.strerror or error}.") from None


for _name in (*TABLES, *locate.KINDS, "coco", "json", "tfds"):
    register_source(_name)(_read_path)


def read_classes(
    source: str,
    max_unreadable: float = 0.05,
    *,
    split: str | None = None,
    label_key: str = "label",
    data_dir: str | None = None,
) -> Classes:
    """A TFDS data set, a set in CLIP_benchmark's layout, or a folder for each class. `source@split` beats `split`."""
    path, named = _resolve(source, data_dir=data_dir)
    if not path.is_dir():
        raise InputError(f"{source} {'is not a folder' if path.exists() else 'does not exist'}.")
    if _is_tfds(path):
        return tfds.read_classes(source, path, named or split, label_key, max_unreadable)
    if clip_benchmark.kind(path) and any(path.glob("*/nshards.txt")):
        return clip_benchmark.read_classes(source, path, named or split, max_unreadable)
    _refuse_split(path, named)
    return class_folders.read(source, path, max_unreadable)


def _resolve(source: str, kind: str | None = None, data_dir: str | None = None) -> tuple[Path, str | None]:
    """The path, and the split after its @."""
    name, at, split = source.rpartition("@")
    if source.startswith(tfds.PREFIX) or (kind == "tfds" and not files.path(name or source).exists()):
        return tfds.find((name or source).removeprefix(tfds.PREFIX), data_dir), split if at else None
    if name and "/" not in split and not files.path(source).exists() and files.path(name).exists():
        return files.path(name), split
    return files.path(source), None


def _is_tfds(folder: Path) -> bool:
    return (folder / tfds.INFO).exists() and (folder / "features.json").exists()


def _refuse_split(path: Path, split: str | None) -> None:
    if split:
        raise InputError(f"{path} has no splits. Leave out @{split}.")


def _read_file(source: str, path: Path, split: str | None, options: Options) -> Pairs:
    kind = options.format or path.suffix[1:].lower()
    if kind in ("coco", "json"):
        return coco.read(path, options, split)
    _refuse_split(path, split)
    if kind not in TABLES:
        return _read_shards(source, {path: files.stamp(path)}, options)
    try:
        return TABLES[kind](path, options)
    except UnicodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).') from None


def _read_folder(source: str, root: Path, split: str | None, options: Options) -> Pairs:
    if options.format == "tfds" or (not options.format and _is_tfds(root)):
        return tfds.read(source, root, split, options)
    if options.format in (None, "webdataset") and clip_benchmark.kind(root) and any(root.glob("*/nshards.txt")):
        return clip_benchmark.read(source, root, split, options)
    _refuse_split(root, split)
    stamps = files.listing(root)
    stamps = {name: stamps[name] for name in visible(stamps)}
    kind = options.format or locate.main_kind(stamps)
    tables = [name for name in stamps if posixpath.basename(name).lower() in METADATA]
    tables = [name for name in tables if "/" not in name] or tables
    if tables and kind in (None, "folder", *TABLES):
        if len(tables) > 1:
            raise InputError(
                f"{source} has several tables: {', '.join(tables[:10])}. Name one, as in {root / tables[0]}."
            )
        pairs = _read_file(source, root / tables[0], None, dataclasses.replace(options, format=None))
        below = posixpath.join(posixpath.dirname(tables[0]), "")
        beside = (name.removeprefix(below) for name in stamps if name.startswith(below))
        folders.report_unlisted(source, (root / tables[0]).parent, beside, pairs)
        return pairs
    if kind == "folder":
        if options.only != "image":
            table = next((name for name in stamps if name.lower().endswith((".csv", ".tsv", ".jsonl"))), None)
            if table and not any(name.lower().endswith((".txt", ".json")) for name in stamps):
                raise InputError(f"{source} has no metadata.csv and no .txt files. Name its table: {root / table}.")
            locate.refuse_mixed_splits(source, set(map(posixpath.dirname, stamps)))
        return folders.read_sidecars(source, root, list(stamps), options)
    if not (names := [name for name in stamps if kind and locate.kind_of(name) == kind]):
        raise InputError(f"{source} holds no {f'{kind} files' if kind else 'pictures, shards or metadata.csv'}.")
    locate.refuse_mixed_splits(source, names)
    return _read_shards(source, {root / name: stamps[name] for name in names}, options)


def _read_shards(source: str, found: locate.Found, options: Options) -> Pairs:
    kind = options.format or locate.main_kind({path.name: stamp for path, stamp in found.items()})
    found = {path: stamp for path, stamp in found.items() if locate.kind_of(path.name) == kind} or found
    if kind == "parquet":
        return parquet.read(source, [parquet.Parquet(*shard) for shard in found.items()], options)
    if kind == "webdataset":
        tars = [(GzippedTar if path.name.lower().endswith("gz") else Tar)(path, found[path]) for path in found]
        return shards.read(source, tars, options)
    if kind in ("tfrecord", "array_record"):
        shard_class = TFRecord if kind == "tfrecord" else ArrayRecord
        return shards.read(source, [shard_class(*shard) for shard in found.items()], options)
    if len(found) > 1:
        raise InputError(f"{source} must match tar, Parquet or TFRecord shards. Name a folder, or join tables with ::.")
    raise InputError(
        f"{source} is not a .csv, .tsv or .jsonl table of pairs, a COCO .json, or a .tar, .parquet or .tfrecord shard. "
        "If it is one under another name, say which with --config.data.format."
    )
