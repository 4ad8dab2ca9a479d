"""Sources of pairs and of labelled images. There is one module a format, and `detect.py` tells them apart."""

import collections
import dataclasses
import logging

from input_pipeline.errors import InputError
from input_pipeline.pairs import Classes, Pairs
from input_pipeline.sources import captions, demo, detect, header, label_table, locate, memory, splits, table
from input_pipeline.sources.dividing import Large
from input_pipeline.sources.formats import class_folders, clip_benchmark, tfds
from input_pipeline.sources.registry import SOURCES, register_source
from input_pipeline.sources.table import Options

__all__ = ["Options", "column_names", "read_classes", "read_pairs", "register_source"]

log = logging.getLogger(__name__)

for _name in detect.FORMATS:
    register_source(_name)(detect.read)


def read_pairs(source: str, options: Options) -> Pairs:
    """Opens a source of images with captions. No image is decoded.

    Args:
        source: A file, folder or pattern, or whatever the reader named by `options.format` takes. `source@split`
            beats `options.split`.
        options: The format, the columns, the split and the images' folder, where they cannot be told.

    Returns:
        The pairs of one split: by default the training split, where there are several.

    Raises:
        InputError: If the source is missing, damaged or ambiguous.
    """
    found = find_pairs(source, options)
    return found.pairs(None) if isinstance(found, Large) else found


def find_pairs(source: str, options: Options) -> Pairs | Large:
    """`read_pairs`, except that with `options.lazy` a large source is left to be read lane by lane."""
    if source.startswith(demo.PREFIX):
        return demo.read(source)
    read = SOURCES[options.format] if options.format else detect.read
    name, _, split = source.rpartition("@")
    if read is not detect.read and name and splits.is_name(split):  # any other @ may be part of an address
        source, options = name, dataclasses.replace(options, split=split)
    data = read(source, options)
    if isinstance(data, Large):
        return Large(lambda chosen: captions.tidy(source, data.pairs(chosen.lane), options), options)
    if isinstance(data, Pairs):
        return captions.tidy(source, data, options)
    return memory.read(data, splits.as_met(options), source)


def read_classes(
    source: str,
    max_unreadable: float = 0.05,
    *,
    split: str | None = None,
    label_key: str = "label",
    data_dir: str | None = None,
    label_column: str | None = None,
    image_column: str | None = None,
    image_folder: str | None = None,
) -> Classes:
    """Opens a source of images with class labels.

    Args:
        source: A folder for each class, a table of labels, a TFDS data set, or a set in CLIP_benchmark's layout.
        max_unreadable: The share of the images that may be unreadable.
        split: By default the validation split, or else the test split. `source@split` beats it.
        label_key: The TFDS feature that holds the labels.
        data_dir: Where TFDS data sets are.
        label_column: A table's, if it has none of the usual names.
        image_column: The same for its images.
        image_folder: Where a table's images are, if not beside it.

    Raises:
        InputError: If the source is missing or damaged, or has fewer than two classes.
    """
    source, path, named = detect.resolve(source, data_dir=data_dir)
    split = named or split
    if not path.exists() and not locate.is_pattern(source):
        raise InputError(f"{source} does not exist.")
    if not path.is_dir():
        options = Options(image_column=image_column, caption_column=label_column, image_folder=image_folder)
        options = dataclasses.replace(options, max_unreadable=max_unreadable, split=split)
        classes = label_table.read(source, path, options)
    elif tfds.fits(path):
        classes = tfds.read_classes(source, path, split, label_key, max_unreadable)
    elif clip_benchmark.fits(path):
        classes = clip_benchmark.read_classes(source, path, split, max_unreadable)
    elif (path / clip_benchmark.COUNT).exists() and clip_benchmark.kind(path.absolute().parent):
        classes = clip_benchmark.read_classes(source, path.absolute().parent, path.absolute().name, max_unreadable)
    else:
        classes = class_folders.read(source, path, split, max_unreadable)
    counts = collections.Counter(" ".join(name.replace("_", " ").casefold().split()) for name in classes.names)
    if repeated := [name for name, count in counts.items() if count > 1]:
        names = ", ".join(repeated[:10])
        log.warning("%s has several classes of the same name, which prompts cannot tell apart: %s.", source, names)
    return classes


def column_names(source: str, options: Options | None = None) -> list[str]:
    """Returns the names of a table's columns."""
    path = detect.resolve(source)[1]

    def with_captions(names: list[str]) -> list[str]:
        table.find_column(path, names, "caption", options or Options())
        return names

    return header.choose(path, with_captions)
