"""From a path to the reader of its format. Every built-in format comes in through `read`."""

import dataclasses
import functools
import posixpath
import re
from pathlib import Path

from input_pipeline.errors import InputError, StorageError
from input_pipeline.io import files
from input_pipeline.pairs import ImageFiles, Pairs, image_names
from input_pipeline.sources import captions, dividing, image_folder, locate, shards, splits
from input_pipeline.sources.dividing import Large
from input_pipeline.sources.formats import (
    clip_benchmark,
    delimited,
    embeddings,
    folders,
    json_file,
    json_lines,
    parquet,
    saved_dataset,
    tfds,
)
from input_pipeline.sources.formats.examples import ArrayRecord, TFRecord
from input_pipeline.sources.formats.tar import GzippedTar, Tar
from input_pipeline.sources.image_files import BucketFiles, visible
from input_pipeline.sources.table import METADATA, Options

# Rows of text, whose splits and images are found in the same way.
ROWS = dict.fromkeys(("csv", "tsv", "txt"), delimited.read) | dict.fromkeys(("jsonl", "ndjson"), json_lines.read)
TABLES = {"json": json_file.read, "coco": json_file.read, "npy": embeddings.read}
FORMATS = (*ROWS, *TABLES, *locate.KINDS, "tfds")


def read(source: str, options: Options) -> Pairs | Large:
    """Reads a file, a folder or a pattern, with or without `@split`, in `options.format` or the one that it shows."""
    try:
        name, path, split = resolve(source, options.format)
        options = dataclasses.replace(options, split=split or options.split)
        if locate.is_pattern(name) and not path.exists():
            return _read_pattern(name, options)
        if not path.exists():
            raise InputError(f"{source} does not exist.")
        return (_read_folder if path.is_dir() else _read_file)(name, path, options)
    except StorageError:
        raise
    except OSError as error:
        raise InputError(f"{error.filename or source} cannot be read: {error.strerror or error}.") from None


def resolve(source: str, kind: str | None = None, data_dir: str | None = None) -> tuple[str, Path, str | None]:
    """The source without its `@split`, its path, and that split."""
    name, at, split = source.rpartition("@")
    if source.startswith(tfds.PREFIX) or (kind == "tfds" and not files.path(name or source).exists()):
        return name or source, tfds.find((name or source).removeprefix(tfds.PREFIX), data_dir), split if at else None
    pattern = locate.is_pattern(name) and re.fullmatch(r"[\w+-]+", split)
    if name and "/" not in split and not files.path(source).exists() and (pattern or files.path(name).exists()):
        return name, files.path(name), split
    return source, files.path(source), None


def _read_file(source: str, path: Path, options: Options) -> Pairs | Large:
    kind = options.format or path.suffix[1:].lower()
    if options.lazy and kind in ROWS and dividing.is_long(path):
        return Large(functools.partial(_read_file, source, path), options)
    try:
        if kind in ROWS:
            return image_folder.select_and_find(path, ROWS[kind](path, options), options)
        if kind in TABLES:
            return TABLES[kind](path, options)
    except UnicodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).') from None
    return _read_shards(source, {path: files.stamp(path)}, options)


def _read_pattern(source: str, options: Options) -> Pairs | Large:
    found = locate.expand(source)
    fixed = re.split(r"[^/]*[{*?[]", source, maxsplit=1)[0]
    if options.split or not splits.role_of(source[len(fixed) :]):  # {train,val}-*.tar asks for both
        depth = len(files.path(fixed).parts)
        names = {"/".join(path.parts[depth:]): path for path in found}
        chosen, options = splits.choose_files(source, list(names), options)
        found = {names[name]: found[names[name]] for name in chosen}
    return _read_shards(source, found, options)


def _read_folder(source: str, root: Path, options: Options) -> Pairs | Large:
    if options.format == "tfds" or (not options.format and tfds.fits(root)):
        return tfds.read(source, root, options)
    if options.format in (None, "webdataset") and clip_benchmark.fits(root):
        return clip_benchmark.read(source, root, options)
    if options.format in (None, "arrow") and saved_dataset.fits(root):
        return _read_shards(source, *saved_dataset.shards(root, options))
    stamps = files.listing(root)
    stamps = {name: stamps[name] for name in visible(stamps)}
    kind = options.format or locate.main_kind(stamps)
    tables = [name for name in stamps if posixpath.basename(name).lower() in METADATA]
    tables = [name for name in tables if "/" not in name] or tables
    if kind == "folder" and not tables and options.only != "image" and not folders.has_sidecars(stamps, options):
        tables = folders.tables_in(stamps)
    if tables and kind in (None, "folder", *ROWS):
        return _read_table_in(source, root, tables, list(stamps), options)
    if kind == "folder":
        return folders.read_sidecars(source, root, list(stamps), options)
    if not (names := [name for name in stamps if kind and locate.kind_of(name) == kind]):
        raise InputError(f"{source} holds no {f'{kind} files' if kind else 'images, shards or metadata.csv'}.")
    names, options = splits.choose_files(source, names, options)
    return _read_shards(source, {root / name: stamps[name] for name in names}, options)


def _read_table_in(source: str, root: Path, tables: list[str], names: list[str], options: Options) -> Pairs | Large:
    count = len(tables)
    tables, options = splits.choose_files(source, tables, options)
    if len(tables) > 1:
        raise InputError(f"{source} has several tables: {', '.join(tables[:10])}. Name one, as in {root / tables[0]}.")
    pairs = _read_file(source, root / tables[0], dataclasses.replace(options, format=None))
    if isinstance(pairs, Pairs) and pairs.splits is None and (count == 1 or "/" in tables[0]):
        below = posixpath.join(posixpath.dirname(tables[0]), "")
        beside = [name.removeprefix(below) for name in names if name.startswith(below)]
        folders.report_unlisted(source, (root / tables[0]).parent, beside, pairs)
    return pairs


def _read_shards(source: str, found: locate.Found, options: Options) -> Pairs | Large:
    kind = options.format or locate.main_kind({path.name: stamp for path, stamp in found.items()})
    found = {path: stamp for path, stamp in found.items() if locate.kind_of(path.name) == kind} or found
    if options.lazy and len(found) >= dividing.MANY_SHARDS:
        return Large(functools.partial(_read_shards, source, found), options)
    first, by_path = next(iter(found)), None
    if kind in ("parquet", "arrow"):
        table_class = parquet.Parquet if kind == "parquet" else parquet.Arrow
        pairs = parquet.read(source, [table_class(*shard) for shard in found.items()], options)
        if isinstance(pairs.pictures, ImageFiles | BucketFiles):
            return image_folder.select_and_find(first, pairs, options)
    elif kind == "webdataset":
        tars = [(GzippedTar if path.name.lower().endswith("gz") else Tar)(path, found[path]) for path in found]
        pairs = shards.read(source, tars, options)
        if (first.parent / clip_benchmark.COUNT).exists():  # one split of CLIP_benchmark's layout
            pairs = captions.lines_apart(source, pairs)
        elif not splits.role_of(first.name):  # a tar of a whole data set's folder
            by_path = splits.of_paths(image_names(pairs.pictures), options.split, within=False)
    elif kind in ("tfrecord", "array_record"):
        shard_class = TFRecord if kind == "tfrecord" else ArrayRecord
        pairs = shards.read(source, [shard_class(*shard) for shard in found.items()], options)
    elif len(found) > 1:
        raise InputError(f"{source} must match tar, Parquet or TFRecord shards. Name a folder, or join tables with ::.")
    else:
        raise InputError(
            f"{source} is not a .csv, .tsv, .jsonl or .json table of pairs, or a .tar, .parquet, .arrow or .tfrecord "
            "shard. If it is one under another name, say which with --config.data.format."
        )
    return splits.select(source, pairs, options, by_path)
