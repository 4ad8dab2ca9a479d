"""Labelled images. They are read as pairs, whose labels then become `Classes`."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.errors import InputError
from input_pipeline.io.columns import distinct
from input_pipeline.pairs import Classes
from input_pipeline.sources import captions, columns
from input_pipeline.sources.image_files import names_image
from input_pipeline.sources.source import Source
from input_pipeline.sources.to_pairs import to_pairs


def of_table(source: Source, label_column: str | None) -> Classes:
    """Reads a table with a label column. An image in several rows, or with a list, has several labels."""
    try:
        pairs = to_pairs(_with_labels_for_captions(source, label_column))
    except InputError as error:  # in the words that this table's user knows
        error.args = (re.sub(r"( a| and| no) caption\b", r"\1 label", str(error)),)
        raise

    cells, cell_of_pair = distinct(pairs.captions)
    labels_of_cell = [_labels(cell) for cell in cells.to_pylist()]
    names = sorted({name for labels in labels_of_cell for name in labels})
    if all(name.isdecimal() for name in names):
        names.sort(key=lambda name: (len(name), name))
    if len(names) < 2:
        raise InputError(f"{source.name} needs two or more classes; it has {len(names)}.")

    number = {name: place for place, name in enumerate(names)}
    numbers_of_cell = pa.array([[number[name] for name in labels] for labels in labels_of_cell], pa.list_(pa.int64()))
    numbers = numbers_of_cell.take(cell_of_pair)
    image_of_label = pairs.picture[numbers.value_parent_indices().to_numpy()]
    image, label = np.unique([image_of_label, numbers.flatten().to_numpy()], axis=1)
    first, label_sets = _by_image(image, label, len(pairs.pictures))

    split = source.options.split
    if not split and pairs.splits is not None:
        split = "+".join(pairs.splits.unique().to_pylist())
    has_several = len(np.unique(image)) < len(image)
    return Classes(pairs.pictures, first, names, label_sets if has_several else None, split=split)


def of_shards(source: Source, column: str, names: list[str], several: bool) -> Classes:
    """Reads shards whose `column` holds class numbers. With `several`, an image has any number of them, not one."""
    pairs = to_pairs(source.with_options(only="image", keep_columns=(column,)))
    cells = pc.split_pattern(pairs.metadata, ", ")
    texts, image = cells.flatten(), cells.value_parent_indices().to_numpy()
    if several:
        given = np.asarray(pc.not_equal(texts, ""))
        texts, image = texts.filter(given), image[given]

    label = pc.index_in(texts, pa.array(map(str, range(len(names))), texts.type)).fill_null(-1).to_numpy()
    if (label < 0).any():
        wrong = int(label.argmin())
        raise InputError(
            f"{source.name}: {pairs.pictures.name(image[wrong])} has the label {texts[wrong].as_py()!r}, "
            f"and its {len(names)} classes are numbered from 0. Choose a split that has labels."
        )
    first, label_sets = _by_image(image, label, len(pairs.pictures))
    return Classes(pairs.pictures, first, names, label_sets if several else None)


def _by_image(image: np.ndarray, label: np.ndarray, image_count: int) -> tuple[np.ndarray, pa.ListArray]:
    """From labels in order of image, gives each image's first label (-1 if it has none), and the list of them all."""
    counts = np.bincount(image, minlength=image_count)
    offsets = np.append(0, counts.cumsum())
    first = np.full(image_count, -1, label.dtype)
    first[counts > 0] = label[offsets[:-1][counts > 0]]
    return first, pa.ListArray.from_arrays(offsets, label)


def _with_labels_for_captions(source: Source, label_column: str | None) -> Source:
    headers = source.headers()
    if any(map(names_image, headers[0])):  # it has no header: the format reads an image and a word, or asks for one
        return source.with_options(caption_column=label_column)

    def find(header: columns.Header) -> Source:
        image_column = source.options.image_column
        if not columns.candidates(header, "image", source.options) and not source.has_places:
            image_column = None  # it was named for the run's other tables
        label = columns.find_label(source.name, header, label_column)
        return source.with_options(image_column=image_column, caption_column=label)

    return columns.in_any(headers, find)


def _labels(cell: str) -> list[str]:
    """Lists a cell's labels, spelled as those of class folders are."""
    items = captions.parse_list(cell)
    if items is None:
        is_list_of_numbers = re.fullmatch(r"\[[\d, ]+\]", cell)
        items = re.findall(r"\d+", cell) if is_list_of_numbers else [cell]
    words = (" ".join(unicodedata.normalize("NFC", item).replace("_", " ").split()) or item for item in items)
    return [re.sub(r"^(\d+)\.0$", r"\1", name) for name in words]  # beside an empty cell, pandas writes 3 as 3.0
