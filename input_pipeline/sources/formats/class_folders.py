"""A folder for each class, named after it."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from input_pipeline.errors import InputError, printable
from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.pairs import Classes
from input_pipeline.sources import locate, splits
from input_pipeline.sources.image_files import image_files, visible
from input_pipeline.sources.options import Options

log = logging.getLogger(__name__)


def read(source: str, root: Path, options: Options) -> Classes:
    """Reads the classes of `root` or, if it holds a folder for each split, those of the wanted one."""
    unseen: list[str] = []
    classes = _by_folder(name for name in locate.listing(root, unseen) if name.lower().endswith(SUFFIXES))
    for sentence in unseen[:10]:
        log.warning("%s", printable(sentence))
    folder = split = _split_folder(source, classes, options)
    while folder:  # some archives repeat it: seg_test/seg_test/
        root, classes = root / folder, _by_folder(name.partition("/")[2] for name in classes[folder])
        folder = folder if list(classes) == [folder] else None
        source = str(root)
    if len(classes) < 2:
        raise InputError(
            f"{source} needs a folder of images for each of two or more classes; it has {len(classes)}. "
            "If the labels are in a table, name its file."
        )
    _warn_of_empty_folders(source, root, classes)
    try:
        names = pa.array([name for members in classes.values() for name in members], pa.large_string())
    except UnicodeEncodeError as error:
        raise InputError(f"{source} has an image whose name is not UTF-8: {error.object!a}. Rename it.") from None
    label = np.repeat(np.arange(len(classes)), [len(members) for members in classes.values()])
    images = image_files(source, root, names, options.max_unreadable)
    keys = [name.replace("_", " ") for name in classes]
    words = [name.replace("_", " ") for name in _unnumbered(list(classes))]
    return Classes(images, label, words, keys=keys, split=split)


def _warn_of_empty_folders(source: str, root: Path, classes: dict[str, list[str]]) -> None:
    others = visible(f"{entry.name}/" for entry in root.iterdir() if entry.name not in classes and entry.is_dir())
    if others:
        log.warning("%s: folders without images are not classes: %s.", source, ", ".join(sorted(others)[:10]))


def _by_folder(names: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in names:
        if "/" in name:
            found.setdefault(name.partition("/")[0], []).append(name)
    return dict(sorted(found.items()))


def _split_folder(source: str, folders: dict[str, list[str]], options: Options) -> str | None:
    """Chooses the folder of the wanted split, or returns None if the folders are classes."""
    # A split's folder holds folders. That of a class called "train" holds images.
    nested = [folder for folder, names in folders.items() if all(name.count("/") > 1 for name in names)]
    only_splits = len(folders) > 1 and all(splits.is_name(folder.lower()) for folder in folders)
    may_be_splits = only_splits or (len(folders) > 1 and any(map(splits.role_of, nested)))
    if not options.split and not may_be_splits:
        return None
    chosen = _choose_folder(source, list(folders), options, bool(nested))
    if chosen and only_splits and chosen not in nested:
        raise InputError(f"{source} holds the splits {', '.join(folders)}, and {chosen}/ has no folder for each class.")
    return chosen


def _choose_folder(source: str, folders: list[str], options: Options, any_nested: bool) -> str | None:
    paths = [f"{folder}/" for folder in folders]
    chosen = splits.choose_files(source, paths, options).paths
    if len(chosen) == len(paths) and not options.split:
        return None
    if len(chosen) != 1 or (len(paths) == 1 and not any_nested):
        raise InputError(f"{source} has no one folder for that split, among {', '.join(paths)[:300]}. Name the folder.")
    return chosen[0].removesuffix("/")


def _unnumbered(folders: list[str]) -> list[str]:
    """Drops the numbers of 001.Albatross and n02085620-Chihuahua. 5_euros and 10_euros keep theirs."""
    matches = [re.fullmatch(r"(n\d{8}|\d{1,9})(?!\.\d)([-._) ]+)(.*[^\W\d_].*)", folder) for folder in folders]
    parts = [match.groups() for match in matches if match]
    if len(parts) < len(folders):
        return folders
    numbers, separators, names = zip(*parts, strict=True)
    if len(set(numbers)) < len(numbers):
        return folders
    dotted = all(separator[0] in ".)" for separator in separators)
    distinct = len({name.lower().removesuffix("s") for name in names}) == len(names)
    if dotted or (distinct and _only_count(numbers)):
        return list(names)
    return folders


def _only_count(numbers: Sequence[str]) -> bool:
    """True for numbers that mean nothing: padded ones such as 003, or all from 0 or 1 on."""
    padded = any(number[0] in "0n" and len(number) > 1 for number in numbers)
    values = sorted(int(number.lstrip("n")) for number in numbers)
    return padded or (values[0] <= 1 and values[-1] - values[0] == len(values) - 1)
