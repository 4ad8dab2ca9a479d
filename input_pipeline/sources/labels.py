"""Labelled images in shards are read as pairs whose captions are class numbers."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.errors import InputError
from input_pipeline.pairs import Classes, Pairs
from input_pipeline.sources.table import Options


def label_options(field: str, max_unreadable: float) -> Options:
    return Options(caption_column=field, max_unreadable=max_unreadable, only="image")


def classes_of(source: str, pairs: Pairs, names: list[str], several: bool = False) -> Classes:
    """With `several`, an image has any number of labels. Otherwise it must have one."""
    numbers = pa.array(map(str, range(len(names))), pairs.captions.type)
    label = pc.index_in(pairs.captions, numbers).fill_null(-1).to_numpy()
    wrong = label < 0
    if several:
        wrong &= pc.not_equal(pairs.captions, "").to_numpy(zero_copy_only=False)
    if wrong.any():
        first = int(wrong.argmax())
        raise InputError(
            f"{source}: {pairs.pictures.name(pairs.picture[first])} has the label {pairs.captions[first].as_py()!r}, "
            f"and its {len(names)} classes are numbered from 0. Choose a split that has labels."
        )
    classes = Classes(pairs.pictures, label[np.unique(pairs.picture, return_index=True)[1]], names)
    if not several:
        return classes
    ends = np.bincount(pairs.picture[label >= 0], minlength=len(pairs.pictures)).cumsum()
    return dataclasses.replace(classes, label_sets=pa.ListArray.from_arrays([0, *ends], label[label >= 0]))
