"""Rows in Python: a list, a dict of columns, a pandas or Arrow table, or a Hugging Face Dataset.

Tables are told by their methods, so that neither pandas nor `datasets` is imported here.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from input_pipeline.errors import InputError
from input_pipeline.sources import columns
from input_pipeline.sources.formats import hugging_face
from input_pipeline.sources.options import Options

Row = Mapping[str, Any]

BYTES = (bytes, bytearray, memoryview, pa.Buffer)
_TAKES = "a list of (image, caption), a pandas or Arrow table, or a Hugging Face Dataset"


def is_dataset_dict(data: Any) -> bool:
    if not isinstance(data, Mapping) or not data:
        return False
    return all(hasattr(each, "features") and hasattr(each, "with_format") for each in data.values())  # not columns


def rows(data: Any, options: Options, name: str) -> Iterator[Row]:
    """Yields a dict for each row. `name` is what messages call the data."""
    for row in _rows(data, options, name):
        yield {str(column): _as_list(cell) for column, cell in row.items()}


def _rows(data: Any, options: Options, name: str) -> Iterable[Row]:
    is_dataset = hasattr(data, "with_format") and hasattr(data, "num_rows")
    if is_dataset and data.format["type"] != "custom":  # its own rows would decode every image
        return _of_arrow(data.with_format("arrow").iter(1024), data.features.arrow_schema, options)
    if isinstance(data, pa.Table | pa.RecordBatch) or hasattr(data, "to_arrow"):
        table = pa.table(data)
        return _of_arrow(table.to_batches(1024), table.schema, options)
    if hasattr(data, "itertuples"):
        return _of_pandas(data)
    if isinstance(data, Mapping):
        return _of_columns(data, name)
    is_iterable = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    if isinstance(data, (str, *BYTES)) or not is_iterable:
        raise InputError(f"{name} must be {_TAKES}, not {type(data).__name__}.")
    return (_of_item(item, options, f"{name}, row {number}") for number, item in enumerate(data))


def _of_arrow(batches: Iterable[pa.Table], schema: pa.Schema, options: Options) -> Iterator[Row]:
    """The images' bytes stay in Arrow's buffers, which a Dataset maps from disk."""
    images = [x.name for x in schema if hugging_face.holds_bytes(x.type) and columns.holds_image(x.name, options)]
    others = [name for name in hugging_face.without_embeddings(schema) if name not in images]
    classes = hugging_face.class_names(schema, options)
    for batch in batches:
        texts = hugging_face.with_class_names(batch.select(others), classes).to_pylist()
        for number, row in enumerate(texts):
            yield {name: _without_copying(batch[name][number]) for name in images} | row


def _without_copying(cell: pa.Scalar) -> Any:
    content = cell
    if cell.is_valid and pa.types.is_struct(cell.type):
        content = cell["bytes"]
    if content.is_valid and hasattr(content, "as_buffer"):
        return content.as_buffer()
    return cell.as_py()


def _of_pandas(frame: Any) -> Iterator[Row]:
    for cells, missing in zip(frame.itertuples(index=False, name=None), frame.isna().to_numpy(), strict=True):
        yield {name: None if absent else cell for name, cell, absent in zip(frame.columns, cells, missing, strict=True)}


def _of_columns(data: Mapping[str, Any], name: str) -> Iterator[Row]:
    lengths = {len(each) if hasattr(each, "__len__") and not isinstance(each, str) else 0 for each in data.values()}
    if len(lengths) != 1 or 0 in lengths:
        raise InputError(f"{name} is a dict, but not of columns of one length. Give {_TAKES}.")
    return (dict(zip(data, cells, strict=True)) for cells in zip(*data.values(), strict=True))


def _of_item(item: Any, options: Options, where: str) -> Row:
    if isinstance(item, Mapping):
        return item
    if isinstance(item, (str, *BYTES)) or not isinstance(item, Sequence | np.ndarray) or len(item) != 2:
        length = f" of {len(item)}" if isinstance(item, tuple | list) else ""
        raise InputError(f"{where} must be (image, caption), not a {type(item).__name__}{length}.")
    image, texts = item[0], _as_list(item[1])
    for caption in texts if isinstance(texts, list) else [texts]:
        if not isinstance(caption, str):
            kind = type(caption).__name__
            raise InputError(f"{where} has {kind} where a caption is expected. A pair is (image, text).")
    if image is None:
        raise InputError(f"{where} has None where an image is expected.")
    return {options.image_column or "image": image, options.caption_column or "caption": texts}


def _as_list(value: Any) -> Any:
    """Lists of captions come as tuples too, and from pandas as arrays."""
    if isinstance(value, np.ndarray) and value.ndim <= 1 and value.dtype.kind in "OUT":
        return value.tolist()
    if isinstance(value, tuple):
        return list(value)
    return value
