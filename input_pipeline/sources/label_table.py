"""A table with an image column and a label column. It is read as pairs whose captions are the labels."""

import contextlib
import dataclasses
import re
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa

from input_pipeline.errors import InputError
from input_pipeline.io import columns
from input_pipeline.pairs import Classes, Pairs
from input_pipeline.sources import captions, detect, header, locate, table
from input_pipeline.sources.table import Options

# In order of preference, since a table may have both a class's name and its number.
USUAL_NAMES = (r"(label|class|category)(name|text)s?", r"labels?|class(es)?|categor(y|ies)", r"target|(label|class)id")


class _NoHeaderError(InputError):
    """The table starts with a row."""


def read(source: str, path: Path, options: Options) -> Classes:
    """`options.caption_column` names the label column. An image in several rows, or with a list, has several labels."""
    first = path if path.exists() else next(iter(locate.expand(source)))
    if first.suffix.lower() in header.SUFFIXES:
        with contextlib.suppress(_NoHeaderError):  # the reader takes an image and a word a line, or asks for a header
            options = header.choose(first, lambda names: _with_columns(first, names, options))
    else:
        options = dataclasses.replace(options, caption_column=options.caption_column or "label")
    try:
        pairs = detect.read(source, dataclasses.replace(options, evaluation=True))
    except InputError as error:  # in the words that this table's user knows
        error.args = (re.sub(r"( a| and) caption\b", r"\1 label", str(error)),)
        raise
    assert isinstance(pairs, Pairs)

    cells, cell = columns.distinct(pairs.captions)
    listed = list(map(_labels, cells.to_pylist()))
    names = sorted({name for each in listed for name in each})
    if all(map(str.isdecimal, names)):
        names.sort(key=lambda name: (len(name), name))
    if len(names) < 2:
        raise InputError(f"{source} needs two or more classes; it has {len(names)}.")
    number = {name: place for place, name in enumerate(names)}
    sets = pa.array([[number[name] for name in each] for each in listed], pa.list_(pa.int64())).take(cell)
    answers = np.stack([pairs.picture[sets.value_parent_indices().to_numpy()], sets.flatten().to_numpy()])
    image, label = np.unique(answers, axis=1)
    counts, lowest = np.bincount(image, minlength=len(pairs.pictures)), np.full(len(pairs.pictures), -1)
    lowest[counts > 0] = label[np.unique(image, return_index=True)[1]]
    label_sets = pa.ListArray.from_arrays(np.append(0, counts.cumsum()), label) if counts.max() > 1 else None
    split = options.split or (None if pairs.splits is None else "+".join(pairs.splits.unique().to_pylist()))
    return Classes(pairs.pictures, lowest, names, label_sets, split=split)


def _with_columns(path: Path, names: list[str], options: Options) -> Options:
    """The options for a table with this header. An image column that it lacks was named for the run's other tables."""
    if any(map(table.names_image, names)):
        raise _NoHeaderError
    if options.image_column and not table.candidates(names, "image", options):
        options = dataclasses.replace(options, image_column=None)
    named = options.caption_column
    patterns = [re.escape(table.plain(named))] if named else USUAL_NAMES
    each = ([name for name in names if re.fullmatch(pattern, table.plain(name))] for pattern in patterns)
    found = [named] if named in names else next(filter(None, each), [])
    if len(found) == 1 and sum(map(bool, names)) > 1:
        return dataclasses.replace(options, caption_column=found[0])
    fault = "several label columns" if found[1:] else f"no column {named!r}" if named else "no label column"
    raise InputError(
        f"{path} has {'no image column' if len(found) == 1 else fault}. Its columns are: {', '.join(names)[:500]}."
        + f" Name one with --config.data.label_column={(found or names)[-1][:50]}." * (len(found) != 1)
    )


def _labels(cell: str) -> list[str]:
    """A cell's labels, spelled as class folders' are. Beside an empty cell, pandas writes 3 as 3.0."""
    items = captions.parse_list(cell)
    if items is None:
        items = re.findall(r"\d+", cell) if re.fullmatch(r"\[[\d, ]+\]", cell) else [cell]
    words = (" ".join(unicodedata.normalize("NFC", item).replace("_", " ").split()) or item for item in items)
    return [re.sub(r"^(\d+)\.0$", r"\1", name) for name in words]
