"""Pairs that are already in Python: a list, a pandas or Arrow table, or a Hugging Face Dataset.

Tables are told by their methods, so that neither pandas nor `datasets` is imported here.
"""

import functools
import hashlib
import io
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from input_pipeline.errors import InputError
from input_pipeline.images import decoding
from input_pipeline.io import files
from input_pipeline.pairs import ImageSet, NamedImages, Pairs
from input_pipeline.sources import arrow, captions, image_folder, records, splits, table
from input_pipeline.sources.image_files import NamedBytes, image_files
from input_pipeline.sources.records import Place, Record
from input_pipeline.sources.table import Options

Row = Mapping[str, Any]

_BYTES = (bytes, bytearray, memoryview, pa.Buffer)
_TAKES = "a list of (image, caption), a pandas or Arrow table, or a Hugging Face Dataset"


def read(data: Any, options: Options, name: str = "the pairs") -> Pairs:
    """Opens pairs in memory.

    Args:
        data: Any iterable of (image, caption or list of captions) or of dicts, a dict of columns, a pandas or Arrow
            table, or a Hugging Face Dataset or DatasetDict. An image is a path, a Pillow image, an array or bytes.
            `Pairs` are returned as they are.
        options: Which columns and which split to take, as for a file.
        name: What messages call the data.

    Returns:
        The pairs. Images that are not files are identified by content, so equal ones are one image.

    Raises:
        InputError: If a row holds no image or no text where one is expected. Rows count from 0.
    """
    if isinstance(data, Pairs):
        return data
    parts = [data]
    if isinstance(data, Mapping) and data and all(hasattr(each, "features") for each in data.values()):  # DatasetDict
        chosen = splits.choose(name, list(map(str, data)), options, certain=True)
        parts, options = [data[split] for split in chosen], splits.within(chosen, options)
    # A generator may reuse its buffer or close its file, so its images are copied.
    kept = _Kept(name, options, copy=not hasattr(parts[0], "__len__"))
    rows = enumerate(row for part in parts for row in _rows(part, options, name))
    pairs = records.read_unindexed(name, itertools.starmap(kept.record, rows), options, kept.image_set)
    pairs = splits.select(name, pairs, options)
    if options.image_folder and kept.only_paths:
        pairs = image_folder.find(Path(name.replace("/", " ")), pairs, options)
    return captions.tidy(name, pairs, options)


class MemoryImages(NamedImages):
    """Images that Python holds, and any files among them."""

    def __init__(self, source: str, names: pa.Array, items: list[Any], digests: np.ndarray, limit: float) -> None:
        super().__init__(source, names, limit)
        self.items, self.identities = items, np.ascontiguousarray(digests)
        self.checksum = hashlib.sha256(self.identities.data).digest()  # for `Pairs.digest`: the names say nothing

    def open(self, index: int) -> decoding.ImageLike:
        item = self.items[index]
        return NamedBytes(bytes(item), self.name(index)) if isinstance(item, _BYTES) else item


class _Kept:
    """Turns rows into records, and keeps their images."""

    def __init__(self, source: str, options: Options, copy: bool) -> None:
        self.source, self.options, self.copy = source, options, copy
        self.items: dict[bytes, Any] = {}
        self.only_paths = False
        self.image_column = functools.lru_cache(64)(self._image_column)

    def record(self, number: int, row: Row) -> Record:
        column = self.image_column(tuple(row))
        fields = records.flatten({key: _plain(value) for key, value in row.items() if key != column})
        try:
            image = records.one_image(row[column])
            if image is None:
                return Record(f"row {number}", None, fields)
            if isinstance(image, str | os.PathLike):
                image = table.clean_path(os.fsdecode(image))
                name, place = image, records.place_of_file(f"file\0{image}")
            else:
                name, (image, place) = f"row {number}", self._identify(image)
        except (InputError, UnicodeError) as error:
            raise InputError(f"{self.source}, row {number}: {str(error).rstrip('.')}.") from None
        self.items.setdefault(place.digest, image)
        return Record(name, place, fields)

    def _identify(self, image: Any) -> tuple[Any, Place]:
        """Encoded images are hashed as in shards, and share their rows of the store. Others are hashed by pixel."""
        if isinstance(image, io.IOBase):
            image = image.getvalue() if isinstance(image, io.BytesIO) else image.read()
        if isinstance(image, _BYTES):
            return bytes(image) if self.copy else image, Place.of(bytes(image))
        if not isinstance(image, Image.Image) and not hasattr(image, "__array__"):
            raise InputError(f"an image is a path, a Pillow image, an array or bytes, not {type(image).__name__}")
        image = image if isinstance(image, Image.Image) else np.asarray(image)
        pixels = np.asarray(decoding.decode(image))
        return pixels if self.copy else image, Place.of(f"pixels {pixels.shape}".encode() + pixels.tobytes())

    def _image_column(self, header: tuple[str, ...]) -> str:
        usual = [key for key in header if records.holds_image(key, self.options)]
        if len(usual) == 1:
            return usual[0]
        return header[table.find_column(self.source, header, "image", self.options)[0]]

    def image_set(self, names: pa.Array, places: np.ndarray) -> ImageSet:
        items, digests = [self.items[digest.tobytes()] for digest in places["digest"]], places["digest"].copy()
        paths = [index for index, item in enumerate(items) if isinstance(item, str)]
        base, limit = Path(self.options.image_folder or ".").expanduser(), self.options.max_unreadable
        if len(paths) == len(items):
            self.only_paths = True
            table.refuse_urls(self.source, items[0], self.options)
            return image_files(self.source, base, names, limit)
        for index in paths:
            path = files.path(items[index]) if files.is_remote(items[index]) else base.absolute() / items[index]
            try:
                content = files.read_bytes(path)
            except (OSError, ValueError) as error:
                raise InputError(f"{self.source}: {path}: {getattr(error, 'strerror', None) or error}.") from None
            items[index] = content if files.is_remote(path) else str(path)
            digests[index] = np.frombuffer(Place.of(content).digest, "<u8")
        return MemoryImages(self.source, names, items, digests, limit)


def _rows(data: Any, options: Options, name: str) -> Iterator[Row]:
    if hasattr(data, "with_format") and hasattr(data, "num_rows") and data.format["type"] != "custom":
        # A Dataset's own rows would decode every image.
        yield from _arrow_rows(data.with_format("arrow").iter(1024), data.features.arrow_schema, options)
    elif isinstance(data, pa.Table | pa.RecordBatch) or hasattr(data, "to_arrow"):
        whole = pa.table(data)
        yield from _arrow_rows(whole.to_batches(1024), whole.schema, options)
    elif hasattr(data, "itertuples"):
        header = list(map(str, data.columns))
        for row, missing in zip(data.itertuples(index=False, name=None), data.isna().to_numpy(), strict=True):
            yield {key: None if absent else cell for key, cell, absent in zip(header, row, missing, strict=True)}
    elif isinstance(data, Mapping):
        lengths = {len(each) if hasattr(each, "__len__") and not isinstance(each, str) else 0 for each in data.values()}
        if len(lengths) != 1 or 0 in lengths:
            raise InputError(f"{name} is a dict, but not of columns of one length. Give {_TAKES}.")
        yield from (dict(zip(map(str, data), row, strict=True)) for row in zip(*data.values(), strict=True))
    elif isinstance(data, (str, *_BYTES)) or not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
        raise InputError(f"{name} must be {_TAKES}, not {type(data).__name__}.")
    else:
        yield from (_as_row(item, options, f"{name}, row {number}") for number, item in enumerate(data))


def _arrow_rows(batches: Any, schema: pa.Schema, options: Options) -> Iterator[Row]:
    """Bytes stay in Arrow's buffers, which a Dataset maps from disk."""
    binary = [
        field.name for field in schema if arrow.holds_bytes(field.type) and records.holds_image(field.name, options)
    ]
    others = [name for name in arrow.text_columns(schema) if name not in binary]
    classes = arrow.class_names(schema, options)
    for batch in batches:
        for row, *cells in zip(
            arrow.rows(batch.select(others), classes), *(batch[name] for name in binary), strict=False
        ):
            yield dict(zip(binary, map(_without_copying, cells), strict=True)) | row


def _without_copying(cell: pa.Scalar) -> Any:
    content = cell["bytes"] if cell.is_valid and pa.types.is_struct(cell.type) else cell
    return content.as_buffer() if content.is_valid and hasattr(content, "as_buffer") else cell.as_py()


def _as_row(item: Any, options: Options, where: str) -> Row:
    if isinstance(item, Mapping):
        return {str(key): value for key, value in item.items()}
    if isinstance(item, (str, *_BYTES)) or not isinstance(item, Sequence | np.ndarray) or len(item) != 2:
        length = f" of {len(item)}" if isinstance(item, tuple | list) else ""
        raise InputError(f"{where} must be (image, caption), not a {type(item).__name__}{length}.")
    image, texts = item[0], _plain(item[1])
    for caption in texts if isinstance(texts, list) else [texts]:
        if not isinstance(caption, str):
            raise InputError(
                f"{where} has {type(caption).__name__} where a caption is expected. A pair is (image, text)."
            )
    if image is None:
        raise InputError(f"{where} has None where an image is expected.")
    return {options.image_column or "image": image, options.caption_column or "caption": texts}


def _plain(value: Any) -> Any:
    """Lists of captions come as tuples too, and from pandas as arrays."""
    if isinstance(value, np.ndarray) and value.ndim <= 1 and value.dtype.kind in "OUT":
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value
