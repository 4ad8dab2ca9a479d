"""A folder for each class, named after it."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from input_pipeline.errors import InputError
from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.io import files
from input_pipeline.pairs import Classes
from input_pipeline.sources import splits
from input_pipeline.sources.image_files import image_files, visible
from input_pipeline.sources.table import Options

log = logging.getLogger(__name__)


def read(source: str, root: Path, split: str | None, max_unreadable: float) -> Classes:
    """The classes of `root` or, if it holds a folder for each split, those of the one to evaluate on."""
    classes = _by_folder(name for name in visible(files.listing(root)) if name.lower().endswith(SUFFIXES))
    folder = split = _split_folder(source, classes, Options(split=split, evaluation=True))
    while folder:  # some archives repeat it: seg_test/seg_test/
        root, classes = root / folder, _by_folder(name.partition("/")[2] for name in classes[folder])
        folder = folder if list(classes) == [folder] else None
        source = str(root)
    if len(classes) < 2:
        raise InputError(
            f"{source} needs a folder of images for each of two or more classes; it has {len(classes)}. "
            "If the labels are in a table, name its file."
        )
    others = visible(f"{entry.name}/" for entry in root.iterdir() if entry.name not in classes and entry.is_dir())
    if others:
        log.warning("%s: folders without images are not classes: %s.", source, ", ".join(sorted(others)[:10]))
    try:
        names = pa.array([name for members in classes.values() for name in members], pa.large_string())
    except UnicodeEncodeError as error:
        raise InputError(f"{source} has an image whose name is not UTF-8: {error.object!a}. Rename it.") from None
    label = np.repeat(np.arange(len(classes)), [len(members) for members in classes.values()])
    images = image_files(source, root, names, max_unreadable)
    keys, words = ([name.replace("_", " ") for name in each] for each in (classes, _unnumbered(list(classes))))
    return Classes(images, label, words, keys=keys, split=split)


def _by_folder(names: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in names:
        if "/" in name:
            found.setdefault(name.partition("/")[0], []).append(name)
    return dict(sorted(found.items()))


def _split_folder(source: str, folders: dict[str, list[str]], options: Options) -> str | None:
    """A split's folder holds folders. That of a class called "train" holds images."""
    nested = [folder for folder, names in folders.items() if all(name.count("/") > 1 for name in names)]
    only_splits = len(folders) > 1 and all(splits.is_name(folder.lower()) for folder in folders)
    if not options.split and not only_splits and not (len(folders) > 1 and any(map(splits.role_of, nested))):
        return None
    paths = [f"{folder}/" for folder in folders]
    chosen, _ = splits.choose_files(source, paths, options)
    if len(chosen) == len(paths) and len(paths) > 1 and not options.split:
        return None
    if len(chosen) != 1 or (options.split and len(paths) == 1 and not nested):
        raise InputError(f"{source} has no one folder for that split, among {', '.join(paths)[:300]}. Name the folder.")
    if chosen[0][:-1] not in nested and only_splits:
        raise InputError(
            f"{source} holds the splits {', '.join(folders)}, and {chosen[0]} has no folder for each class."
        )
    return chosen[0][:-1]


def _unnumbered(folders: list[str]) -> list[str]:
    """001.Albatross and n02085620-Chihuahua without their numbers. 5_euros and 10_euros keep theirs."""
    parts = [
        match
        for folder in folders
        if (match := re.fullmatch(r"(n\d{8}|\d{1,9})(?!\.\d)([-._) ]+)(.*[^\W\d_].*)", folder))
    ]
    if len(parts) < len(folders) or len({part[1] for part in parts}) < len(parts):
        return folders
    numbers, names = sorted(int(part[1].lstrip("n")) for part in parts), [part[3] for part in parts]
    padded = any(part[1][0] in "0n" and len(part[1]) > 1 for part in parts)
    dotted = all(part[2][0] in ".)" for part in parts)
    counted = numbers[0] <= 1 and numbers[-1] - numbers[0] == len(numbers) - 1
    distinct = len({name.lower().removesuffix("s") for name in names}) == len(names)
    return names if dotted or (distinct and (padded or counted)) else folders
