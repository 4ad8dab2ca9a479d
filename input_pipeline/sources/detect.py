"""From what the user named to a `Source`. This is where the built-in formats are told apart."""

import dataclasses
import posixpath
import re
from pathlib import Path

from input_pipeline.embeddings.external import open_matrix
from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.sources import locate, splits
from input_pipeline.sources.embeddings import EmbeddingSource
from input_pipeline.sources.formats import (
    clip_benchmark,
    delimited,
    examples,
    folders,
    json_file,
    json_lines,
    parquet,
    saved_dataset,
    tar,
    tfds,
    workbook,
)
from input_pipeline.sources.locate import Found
from input_pipeline.sources.options import Options
from input_pipeline.sources.shards import ShardSource
from input_pipeline.sources.source import Source
from input_pipeline.sources.tables import METADATA, FolderSource, Table, TableSource, reading

LINES = dict.fromkeys(("csv", "tsv", "txt"), delimited.table) | dict.fromkeys(("jsonl", "ndjson"), json_lines.table)
FORMATS = (*LINES, "json", "coco", *workbook.SUFFIXES, "npy", *locate.KINDS, "tfds")
BESIDE_EMBEDDINGS = (".tsv", ".csv", ".jsonl", ".parquet")


def find(source: str, options: Options) -> Source:
    """Finds a file, a folder or a pattern, with or without `@split`, in `options.format` or the one that it shows."""
    with reading(source):
        name, path, split = resolve(source, options.format)
        options = dataclasses.replace(options, split=split or options.split)
        unseen: list[str] = []
        if path.is_dir():
            found = _in_folder(name, path, options, unseen)
        elif path.exists():
            found = _in_file(name, path, options)
        elif locate.is_pattern(name):
            found = _in_pattern(name, options, unseen)
        else:
            raise InputError(f"{source} does not exist.")
    return dataclasses.replace(found, unseen=unseen)


def find_table(path: Path) -> Table:
    """Recognises a file of rows that need have nothing to do with images."""
    suffix = path.suffix[1:].lower()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    with reading(path):
        if suffix in LINES:
            return LINES[suffix](path)
        if suffix == "json":
            return json_file.table(path, Options())[0]
        if suffix in workbook.SUFFIXES:
            return workbook.table(path, Options())[0]
        if (kind := locate.kind_of(path.name)) in parquet.SHARDS:
            return parquet.SHARDS[kind](path, files.stamp(path)).as_table()
    raise InputError(f"{path} is not a .csv, .tsv, .jsonl, .json, .xlsx, .parquet or .arrow table.")


def resolve(source: str, kind: str | None = None, data_dir: str | None = None) -> tuple[str, Path, str | None]:
    """Returns the source without its `@split`, its path, and that split."""
    name, _, split = source.rpartition("@")
    if source.startswith(tfds.PREFIX) or (kind == "tfds" and not files.path(name or source).exists()):
        folder = tfds.find((name or source).removeprefix(tfds.PREFIX), data_dir)
        return name or source, folder, split if name else None
    if name and "/" not in split and not files.path(source).exists():
        is_pattern = locate.is_pattern(name) and re.fullmatch(r"[\w+-]+", split)
        if is_pattern or files.path(name).exists():
            return name, files.path(name), split
    return source, files.path(source), None


def _in_file(source: str, path: Path, options: Options) -> Source:
    kind = options.format or path.suffix[1:].lower()
    if kind in LINES:
        return TableSource.of(LINES[kind](path), options)
    if kind in ("json", "coco"):
        return TableSource.of(*json_file.table(path, options))
    if kind in workbook.SUFFIXES:
        return TableSource.of(*workbook.table(path, options))
    if kind == "npy":
        matrix, table = open_matrix(path), find_table(_beside_embeddings(path))
        return EmbeddingSource(name=str(path), options=options, unit=table.unit, path=path, matrix=matrix, table=table)
    return _in_shards(source, {path: files.stamp(path)}, options)


def _beside_embeddings(array: Path) -> Path:
    found = [x for x in array.parent.iterdir() if x.stem == array.stem and x.suffix.lower() in BESIDE_EMBEDDINGS]
    if len(found) != 1:
        has = " and ".join(sorted(file.name for file in found)) or "none"
        raise InputError(
            f"{array} needs one table of captions beside it, {array.stem}{', '.join(BESIDE_EMBEDDINGS)}. It has {has}."
        )
    return found[0]


def _in_pattern(source: str, options: Options, unseen: list[str]) -> Source:
    found = locate.expand(source, unseen)
    folder = re.split(r"[^/]*[{*?[]", source, maxsplit=1)[0]
    if splits.role_of(source[len(folder) :]) and not options.split:  # {train,val}-*.tar asks for both
        return _in_shards(source, found, options)
    depth = len(files.path(folder).parts)
    paths = {"/".join(path.parts[depth:]): path for path in found}
    chosen = splits.choose_files(source, list(paths), options)
    shards = _in_shards(source, {paths[name]: found[paths[name]] for name in chosen.paths}, chosen.options)
    return dataclasses.replace(shards, split_of_files=chosen.only_split)


def _in_folder(source: str, root: Path, options: Options, unseen: list[str]) -> Source:
    if options.format == "tfds" or (not options.format and tfds.fits(root)):
        return tfds.find_pairs(source, root, options)
    if options.format in (None, "webdataset") and clip_benchmark.fits(root):
        return clip_benchmark.find_pairs(source, root, options)
    if options.format in (None, "arrow") and saved_dataset.fits(root):
        return _in_shards(source, *saved_dataset.shards(root, options))
    return _in_listing(source, root, locate.listing(root, unseen), options)


def _in_listing(source: str, root: Path, stamps: dict[str, files.Stamp], options: Options) -> Source:
    """Reads a folder that has no published layout by what it holds."""
    kind = options.format or _kind_of_folder(source, root, stamps, options)
    tables = _metadata_tables(list(stamps))
    if kind == "folder" and not tables and options.only != "image" and not folders.has_sidecars(stamps, options):
        tables = folders.tables_in(stamps)
    if tables and kind in (None, "folder", *LINES):
        return _in_table_of_folder(source, root, tables, list(stamps), options)
    if kind == "folder":
        return FolderSource(name=source, options=options, table=folders.table(root, list(stamps)))

    names = [name for name in stamps if kind and locate.kind_of(name) == kind]
    if not names:
        wanted = f"{kind} files" if kind else "images, shards or metadata.csv"
        raise InputError(f"{source} holds no {wanted}.")
    chosen = splits.choose_files(source, names, options)
    shards = _in_shards(source, {root / name: stamps[name] for name in chosen.paths}, chosen.options)
    return dataclasses.replace(shards, split_of_files=chosen.only_split)


def _metadata_tables(names: list[str]) -> list[str]:
    """Lists a folder's own metadata.csv and its like or, if it has none, those of the folders below it."""
    tables = [name for name in names if posixpath.basename(name).lower() in METADATA]
    return [name for name in tables if "/" not in name] or tables


def _kind_of_folder(source: str, root: Path, stamps: dict[str, files.Stamp], options: Options) -> str | None:
    """Returns the kind of file that makes up most of a folder, unless reading those would pass over its images."""
    kind = locate.main_kind(stamps)
    images = locate.images_in(stamps)
    if kind in (None, "folder") or not images:
        return kind
    shards = [name for name in stamps if locate.kind_of(name) == kind]
    if kind in parquet.SHARDS and not parquet.hold_images(kind, {root / x: stamps[x] for x in shards}, options):
        # The table may list these very images. Where only images are read, it may as well be an old index of them.
        needs_table = options.only != "image" or options.named_columns() or _metadata_tables(shards)
        return kind if needs_table else "folder"
    if len(images) < len(shards):  # a few illustrations beside a data set
        return kind
    raise InputError(
        f"{source} holds both images, such as {images[0]}, and {kind} files, such as {shards[0]}. "
        f"Say which to read with --config.data.format=folder or --config.data.format={kind}."
    )


def _in_table_of_folder(source: str, root: Path, tables: list[str], names: list[str], options: Options) -> Source:
    chosen = splits.choose_files(source, tables, options)
    first = chosen.paths[0]
    if len(chosen.paths) > 1:
        listed = ", ".join(chosen.paths[:10])
        raise InputError(f"{source} has several tables: {listed}. Name one, as in {root / first}.")
    found = _in_file(source, root / first, dataclasses.replace(chosen.options, format=None))
    found = dataclasses.replace(found, split_of_files=chosen.only_split)
    # The images beside one of several tables may well be those of another.
    if isinstance(found, TableSource) and (len(tables) == 1 or "/" in first):
        folder = posixpath.join(posixpath.dirname(first), "")
        found.files_beside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
    return found


def _in_shards(source: str, found: Found, options: Options) -> Source:
    kind = options.format or locate.main_kind({path.name: stamp for path, stamp in found.items()})
    found = {path: stamp for path, stamp in found.items() if locate.kind_of(path.name) == kind} or found
    if kind in parquet.SHARDS:
        return _in_parquet(source, kind, found, options)
    if kind in examples.SHARDS:
        shards = [examples.SHARDS[kind](path, stamp) for path, stamp in found.items()]
        return ShardSource(name=source, options=options, shards=shards)
    if kind == "webdataset":
        return _in_tars(source, found, options)
    if len(found) > 1:
        raise InputError(f"{source} must match tar, Parquet or TFRecord shards. Name a folder, or join tables with ::.")
    raise InputError(
        f"{source} is not a .csv, .tsv, .jsonl, .json or .xlsx table of pairs, or a .tar, .parquet, .arrow or "
        ".tfrecord shard. If it is one under another name, say which with --config.data.format."
    )


def _in_parquet(source: str, kind: str | None, found: Found, options: Options) -> Source:
    shards = [parquet.SHARDS[kind](path, stamp) for path, stamp in found.items()]
    if parquet.hold_images(kind, found, options):
        return ShardSource(name=source, options=options, shards=shards)
    return TableSource(name=source, options=options, unit="row", tables=[shard.as_table() for shard in shards])


def _in_tars(source: str, found: Found, options: Options) -> Source:
    first = next(iter(found))
    of_benchmark = (first.parent / clip_benchmark.COUNT).exists()
    shards = [tar.shard(path, stamp, caption_a_line=of_benchmark) for path, stamp in found.items()]
    may_hold_splits = not of_benchmark and not splits.role_of(first.name)  # a tar of a whole data set's folder
    return ShardSource(name=source, options=options, shards=shards, may_hold_splits=may_hold_splits)
