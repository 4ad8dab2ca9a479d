"""Finding the image files that a table names: beside it, in `data.image_folder`, or in a folder nearby."""

import dataclasses
import logging
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from input_pipeline.errors import InputError
from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.io import files
from input_pipeline.io.columns import as_text
from input_pipeline.pairs import Pairs, image_names, strings
from input_pipeline.sources import splits
from input_pipeline.sources.image_files import image_files, visible
from input_pipeline.sources.table import METADATA, Options

log = logging.getLogger(__name__)

DEPTH, FOLDERS = 4, 5_000  # the search's limits, since a table may lie in a home directory
_FOR_IMAGES = re.compile(r"(?i)(.*[-_ ])?(images?|imgs?|pictures|photos)")
_FOR_TABLES = re.compile(r"(?i)(.*[-_ ])?(annotations?|anns?|captions?|labels|meta(data)?|texts?|splits|tables|csvs?)")


def select_and_find(table: Path, pairs: Pairs, options: Options) -> Pairs:
    """A table's pairs of the wanted split, with their files.

    The paths in a metadata.csv tell splits, as in Hugging Face's image folders. Any other table is a list that someone
    chose, and its paths count only when a split is asked for.
    """
    described, by_path = table.name.lower() in METADATA, None
    if described or options.split:
        within = described and not splits.is_training(table.parent)
        by_path = splits.of_paths(image_names(pairs.pictures), options.split, within or bool(options.split))
    selected = splits.select(table, pairs, options, by_path)
    if by_path is None and selected.splits is None and not (options.only or options.split):
        splits.warn_of_folders(table, pairs)
    return find(table, selected, options)


def find(table: Path, pairs: Pairs, options: Options, usual: Sequence[Path] = ()) -> Pairs:
    """The same pairs, with their images' names leading to the files. Names and digest stay as the table has them.

    Args:
        table: The file that names the images.
        pairs: Its pairs.
        options: Its `image_folder` is tried first, and its `split` decides between folders that hold the same names.
        usual: The format's own places for images, of which one must hold some. By default they are the table's folder
            and the working directory, and missing files are left for `Unreadable` to count.

    Raises:
        InputError: If several folders hold the images, or `image_folder` does not exist.
    """
    names, source = image_names(pairs.pictures), pairs.pictures.unreadable.source
    sample = names[:: max(1, len(names) // (8 if files.is_remote(table) else 100))].to_pylist()
    here = table.parent if files.is_remote(table) else Path(os.path.abspath(table)).parent
    told = pairs.splits[0].as_py() if pairs.splits is not None else options.split
    role = splits.role_of(f"{told or ''} {table.name} {here.name * splits.is_name(here.name.lower())}")

    def at(base: Path | str, paths: pa.Array | None = None) -> Pairs:
        return dataclasses.replace(pairs, pictures=image_files(source, base, names, options.max_unreadable, paths))

    def search(roots: Sequence[Path]) -> Pairs | None:
        found = _match(table, sample, roots, role)
        if 2 * len(found) < len(sample):
            return None
        log.info("%s: its images are such as %s.", source, next(iter(found.values())))
        bases = {path.removesuffix(name) if path.endswith(name) else None for name, path in found.items()}
        if len(found) == len(names) or len(bases) > 1 or None in bases or len(found) < len(sample):
            found = found if len(sample) == len(names) else _match(table, list(strings(names)), roots, role)
            return at(roots[0], as_text(found.get(name, name) for name in strings(names)))
        return at(str(bases.pop()))

    if options.only == "caption" or os.path.isabs(sample[0]) or files.is_remote(sample[0]):
        return at(here)
    if options.image_folder:
        folder = _named_folder(options.image_folder, here)
        if found := at(folder) if 2 * _count(folder, sample) >= len(sample) else search([folder]):
            return found
        log.warning("data.image_folder=%s lacks the images of %s, such as %s.", folder, source, sample[0])
    if usual:
        best = next((folder for folder in usual if _count(folder, sample[:: max(1, len(sample) // 8)])), here)
    else:
        best = here if files.is_remote(here) else max(here, Path(), key=lambda folder: _count(folder, sample))
    count = _count(best, sample)
    if 2 * count < len(sample) and (found := search([here]) or search(_around(here))):
        return found
    if usual and not count:
        raise InputError(
            f"The images of {table}, such as {sample[0]}, are not beside it or in a folder nearby. "
            "Name their folder with --config.data.image_folder."
        )
    return at(best)


def _named_folder(name: str, here: Path) -> Path:
    for folder in [files.path(name)] if files.is_remote(name) else [files.path(name).absolute(), here / name]:
        if folder.is_dir():
            return folder
    raise InputError(f"data.image_folder={name} is not a folder, in the working directory or beside the table.")


def _count(folder: Path, names: Sequence[str]) -> int:
    if files.is_remote(folder):
        return sum((folder / name).exists() for name in names if not files.is_remote(name))
    return sum(os.path.exists(os.path.join(folder, name)) for name in names)


def _around(here: Path) -> list[Path]:
    """Where to look one level up. Not everywhere: the data set next door may have a 0.jpg too."""
    if _FOR_TABLES.fullmatch(here.name):
        return [here.parent]
    try:
        return sorted(
            folder for folder in here.parent.iterdir() if _FOR_IMAGES.fullmatch(folder.name) and folder != here
        )
    except (OSError, ValueError):
        return []


def _match(table: Path, names: Sequence[str], roots: Sequence[Path], role: str | None) -> dict[str, str]:
    """Each name's file: the one whose path ends with it, perhaps but for the suffix."""
    below: dict[str, list[str]] = {posixpath.basename(name): [] for name in names}
    for root in roots:
        for folder, file in _files(root):
            if file in below:
                below[file].append(f"{folder}/{file}")
            elif (stem := file.rpartition(".")[0]) in below and file.lower().endswith(SUFFIXES):
                below[stem].append(f"{folder}/{file}")
    by_tail: dict[str, list[str]] = {name: [] for name in names}
    for key, paths in below.items():
        for path in paths:
            parts = [*path.split("/")[:-1], key]
            for first in range(len(parts)):
                by_tail.get("/".join(parts[first:]), []).append(path)
    found = {}
    for name, paths in by_tail.items():
        if len(paths) > 1:
            paths = _one_of(table, name, paths, role)
        if paths:
            found[name] = paths[0]
    return found


def _one_of(table: Path, name: str, paths: list[str], role: str | None) -> list[str]:
    """Of the files that fit a name, the one in its split's folder."""
    shared = len(posixpath.commonpath(paths)) + ("://" in paths[0])
    fitting = [path for path in paths if role and splits.role_of(posixpath.dirname(path)[shared:]) == role] or paths
    if len({os.path.realpath(path) for path in fitting}) == 1:
        return fitting
    folders = sorted({path.rsplit("/", name.count("/") + 1)[0] for path in fitting})
    likeliest = max(folders, key=lambda folder: bool(_FOR_IMAGES.fullmatch(posixpath.basename(folder))))
    advice = f"Name the folder with --config.data.image_folder={likeliest}" if len(folders) > 1 else "Add the suffix"
    raise InputError(f"{table} names {name}, which may be any of {', '.join(fitting[:5])}. {advice}")


def _files(root: Path) -> Iterator[tuple[str, str]]:
    """The folder and name of each file below `root`, nearest first."""
    if files.is_remote(root):
        yield from (f"{str(root).rstrip('/')}/{name}".rpartition("/")[::2] for name in visible(files.listing(root)))
        return
    queue = [(str(root), 0)]
    for folder, depth in queue:
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.is_dir():
                        yield folder, entry.name
                    elif depth < DEPTH and len(queue) < FOLDERS and visible([f"{entry.name}/"]):
                        queue.append((entry.path, depth + 1))
        except OSError:
            continue
