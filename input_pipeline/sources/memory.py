"""Pairs that are already in Python. Their images are paths, or are held in memory and known by their content."""

import dataclasses
import functools
import hashlib
import io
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
from input_pipeline.pairs import ImageSet, NamedImages, Pairs, sources_in
from input_pipeline.sources import batch, captions, columns, image_folder, image_lists, rows, splits, urls
from input_pipeline.sources.batch import NO_IMAGE, Record
from input_pipeline.sources.cell_text import flatten
from input_pipeline.sources.columns import Header
from input_pipeline.sources.formats import python_objects
from input_pipeline.sources.formats.python_objects import BYTES
from input_pipeline.sources.image_files import NamedBytes, clean_path, image_files
from input_pipeline.sources.options import Options
from input_pipeline.sources.shards import content_keys
from input_pipeline.sources.source import Places, Source
from input_pipeline.sources.to_pairs import to_pairs


def read(data: Any, options: Options, name: str = "the pairs") -> Pairs:
    """Opens pairs in memory.

    Args:
        data: Any iterable of (image, caption or list of captions) or of dicts, a dict of columns, a pandas, polars or
            Arrow table, or a Hugging Face Dataset or DatasetDict. An image is a path, a Pillow image, an array or
            bytes. `Pairs` are returned as they are.
        options: Which columns and which split to take, as for a file.
        name: What messages call the data.

    Returns:
        The pairs. Images that are not files are identified by content, so equal ones are one image.

    Raises:
        InputError: If a row holds no image or no text where one is expected. Rows count from 0.
    """
    if isinstance(data, Pairs):
        return data
    source = find(data, options, name)
    return captions.tidy(name, to_pairs(source), source.options)


def find(data: Any, options: Options, name: str) -> "MemorySource":
    """Makes a source of the data or, of a DatasetDict, of its wanted split."""
    if hasattr(data, "collect") and not hasattr(data, "__len__"):  # a polars LazyFrame
        data = data.collect()
    parts = [data]
    if python_objects.is_dataset_dict(data):
        chosen = splits.choose(name, [str(split) for split in data], options, certain=True)
        parts, options = [data[split] for split in chosen], splits.within(chosen, options)
    return MemorySource(name=name, options=options, unit="row", parts=parts)


class MemoryImages(NamedImages):
    """Images that Python holds, and any files among them."""

    def __init__(self, source: str, names: pa.Array, items: list[Any], digests: np.ndarray, limit: float) -> None:
        super().__init__(source, names, limit)
        self.items, self.identities = items, np.ascontiguousarray(digests)
        self.checksum = hashlib.sha256(self.identities.data).digest()  # for `Pairs.digest`: the names say nothing

    def open(self, index: int) -> decoding.ImageLike:
        item = self.items[index]
        if isinstance(item, BYTES):
            return NamedBytes(bytes(item), self.name(index))
        return item


@dataclasses.dataclass(kw_only=True)
class MemorySource(Source):
    parts: Sequence[Any]
    _by_digest: dict[bytes, Any] = dataclasses.field(init=False, default_factory=dict)  # the images that the rows had

    has_places = True

    def headers(self) -> list[Header]:
        first_row = next(python_objects.rows(self.parts[0], self.options, self.name), {})
        return [list(flatten(first_row))]

    def rows(self) -> Iterator[pa.Table]:
        return rows.of_batches(self.name, batch.of_records(self._records(), self.options), self.options)

    def _records(self) -> Iterator[tuple[int, Record]]:
        image_columns = functools.lru_cache(64)(self._image_columns)
        found = (row for part in self.parts for row in python_objects.rows(part, self.options, self.name))
        for number, row in enumerate(found):
            names = image_columns(tuple(row))
            fields = {name: value for name, value in row.items() if name not in names}
            images = image_lists.of_row(row[name] for name in names) or [None]
            for place, image in enumerate(images, 1):
                try:
                    record = self._record(fields, image, f"row {number}" if place == 1 else f"row {number}/{place}")
                except (InputError, UnicodeError) as error:
                    raise InputError(f"{self.name}, row {number}: {str(error).rstrip('.')}.") from None
                yield number, record

    def _image_columns(self, header: Header) -> list[str]:
        usual = [place for place, name in enumerate(header) if columns.holds_image(name, self.options)]
        if len(usual) == 1 and not self.options.image_column:
            return [header[place] for place in columns.with_further_images(header, usual[0])]
        return [header[place] for place in columns.find_images(self.name, header, self.options)]

    def _record(self, fields: Mapping[str, Any], image: Any, name: str) -> Record:
        if image is None:
            return Record(fields, name, fault=NO_IMAGE)
        if isinstance(image, str | os.PathLike):
            image = name = clean_path(os.fsdecode(image))
            content = f"file\0{image}".encode(errors="surrogatepass")
        else:
            image, content = self._with_content(image)
        place = batch.place_of(content)
        self._by_digest.setdefault(place[-16:], image)
        return Record(fields, name, place)

    def _with_content(self, image: Any) -> tuple[Any, bytes]:
        """Returns the image to hold on to, and the bytes that identify it: a file's, as in shards, or its pixels."""
        copy = not hasattr(self.parts[0], "__len__")  # a generator may reuse its buffer or close its file
        if isinstance(image, io.BytesIO):
            image = image.getvalue()
        elif isinstance(image, io.IOBase):
            image = image.read()
        if isinstance(image, BYTES):
            content = bytes(image)
            return content if copy else image, content
        if not isinstance(image, Image.Image):
            if not hasattr(image, "__array__"):
                raise InputError(f"an image is a path, a Pillow image, an array or bytes, not {type(image).__name__}")
            image = np.asarray(image)
        pixels = np.asarray(decoding.decode(image))
        return pixels if copy else image, f"pixels {pixels.shape}".encode() + pixels.tobytes()

    def image_keys(self, names: pa.Array, places: Places) -> pa.Array:
        return content_keys(places)

    def images(self, names: pa.Array, places: Places) -> ImageSet:
        digests = places["digest"].copy()
        items = [self._by_digest[digest.tobytes()] for digest in digests]
        base, limit = Path(self.options.image_folder or ".").expanduser(), self.options.max_unreadable
        paths = [index for index, item in enumerate(items) if isinstance(item, str)]
        if len(paths) == len(items):
            if urls.start(names, self.options):
                raise urls.error(self.name)
            return image_files(self.name, base, names, limit)
        for index in paths:  # among other images, files are known by their content too
            path = files.path(items[index]) if files.is_remote(items[index]) else base.absolute() / items[index]
            try:
                content = files.read_bytes(path)
            except (OSError, ValueError) as error:
                raise InputError(f"{self.name}: {path}: {getattr(error, 'strerror', None) or error}.") from None
            items[index] = content if files.is_remote(path) else str(path)
            digests[index] = np.frombuffer(batch.digest_of(content), "<u8")
        return MemoryImages(self.name, names, items, digests, limit)

    def locate(self, pairs: Pairs) -> Pairs:
        if not self.options.image_folder or isinstance(sources_in(pairs.pictures)[0], MemoryImages):
            return pairs
        as_if_a_table_here = Path(self.name.replace("/", " "))
        return image_folder.find(as_if_a_table_here, pairs, self.options)
