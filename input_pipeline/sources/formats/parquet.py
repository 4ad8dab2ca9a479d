"""Parquet and Arrow files, with the images in a column: as bytes, as paths, or in Hugging Face's struct of both."""

import contextlib
import itertools
import posixpath
from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from input_pipeline.errors import InputError, StorageError
from input_pipeline.io import files
from input_pipeline.pairs import Pairs
from input_pipeline.sources import arrow, dividing, records, shards, table
from input_pipeline.sources.records import Place, Record
from input_pipeline.sources.shards import DamagedError, Shard
from input_pipeline.sources.table import Options

ROWS = 128  # in memory at once: a row group may hold gigabytes


class Parquet(Shard):
    """A part is a row group. Its images are compressed together, so they are unpacked together, into the cache."""

    FORMAT = "Parquet"
    streamed = True

    def records(self, options: Options) -> Iterator[Record]:
        with self._file() as (file, schema, parts):
            column, classes = self._image_column(schema, options), arrow.class_names(schema, options)
            wanted, numbers = list(dict.fromkeys([column, *arrow.text_columns(schema)])), itertools.count()
            for part in range(parts):
                start = 0
                for batch in self._batches(file, part, wanted):
                    if not part and not start and _only_paths(batch[column].to_pylist()):
                        raise _NoImagesError
                    for row, number in zip(arrow.rows(batch, classes), numbers, strict=False):
                        image, fault = self._content(row[column])
                        fields = records.flatten(row)
                        name = records.name_of(fields, number, f"{column}/path")
                        fields = {key: x for key, x in fields.items() if key not in (column, f"{column}/bytes")}
                        yield Record(name, Place.of(image, start, part) if image else None, fields, fault)
                        start += len(image)

    def image(self, part: int, start: int, size: int, options: Options) -> bytes:
        def unpack(images: IO[bytes]) -> None:
            with contextlib.suppress(DamagedError), self._file() as (file, schema, _):  # the index ends there too
                for batch in self._batches(file, part, [self._image_column(schema, options)]):
                    images.writelines(self._content(cell)[0] for cell in batch[0].to_pylist())

        return self.cache.read((self.key, options.image_column, part), unpack, start, size)

    def paths(self, options: Options, first: "Parquet") -> Iterator[Record]:
        """The records of a table that only names its images, with the names as seen from `first`'s folder."""
        folder = posixpath.relpath(posixpath.dirname(self.name), posixpath.dirname(first.name))
        with self._file() as (file, schema, parts):
            column = schema.names[table.find_column(self.path, schema.names, "image", options)[0]]
            classes = arrow.class_names(schema, options)
            batches = (batch for part in range(parts) for batch in self._batches(file, part, schema.names))
            for number, row in enumerate(row for batch in batches for row in arrow.rows(batch, classes)):
                cell = row.pop(column)
                try:
                    cell = records.one_image(cell)
                    name = "" if isinstance(cell, bytes) else "".join(records.texts(cell))
                except InputError as error:
                    yield Record(f"row {number}", None, row, str(error))
                    continue
                if name and folder != "." and "://" not in name:
                    name = posixpath.normpath(posixpath.join(folder, name))
                yield records.loose_record(name, row) if name else Record(f"row {number}", None, row)

    def _content(self, cell: Any) -> tuple[bytes, str]:
        """A cell's image, or why it has none. Among rows with bytes, some may have only a path."""
        try:
            image = records.one_image(cell) or b""
            if isinstance(image, str):
                image = files.read_bytes(files.path(image) if "://" in image else self.path.parent / image)
        except StorageError:
            raise
        except InputError as error:
            return b"", str(error).rstrip(".")
        except (OSError, ValueError):
            return b"", "no bytes, and no file at its path"
        return image, ""

    @contextlib.contextmanager
    def _file(self) -> Iterator[tuple[Any, pa.Schema, int]]:
        """The open file, its schema and its number of parts."""
        with self.open() as file:
            try:
                yield self._parse(file)
            except (pa.ArrowException, OSError, UnicodeError, OverflowError, KeyError) as error:
                if isinstance(error, StorageError) or getattr(error, "errno", None):
                    raise
                raise DamagedError(f"is cut off, damaged or not {self.FORMAT}") from None

    def _parse(self, file: IO[bytes]) -> tuple[Any, pa.Schema, int]:
        parsed = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        return parsed, parsed.schema_arrow, parsed.num_row_groups

    def _batches(self, file: Any, part: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        return file.iter_batches(ROWS, [part], columns, use_threads=False)

    def _image_column(self, schema: pa.Schema, options: Options) -> str:
        binary = [field.name for field in schema if arrow.holds_bytes(field.type)]
        found = [name for name in binary if records.holds_image(name, options)]
        if not found and not options.image_column:
            found = [name for name in binary if "list" not in str(schema.field(name).type)] or binary
        if len(found) > 1:
            raise InputError(f"{self.path} has {records.several_images(found)}.")
        if not found:
            raise _NoImagesError
        return found[0]


class Arrow(Parquet):
    """Arrow's stream format, which `save_to_disk` writes, or its file format. The whole shard is one part."""

    FORMAT = "Arrow"

    def _parse(self, file: IO[bytes]) -> tuple[Any, pa.Schema, int]:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        if is_file:
            reader = pa.ipc.open_file(file)
            return map(reader.get_batch, range(reader.num_record_batches)), reader.schema, 1
        reader = pa.ipc.open_stream(file)
        return self._to_the_end(reader, file), reader.schema, 1

    def _to_the_end(self, reader: pa.RecordBatchReader, file: IO[bytes]) -> Iterator[pa.RecordBatch]:
        yield from reader
        file.seek(-8, 2)
        if file.read(8) != b"\xff\xff\xff\xff\0\0\0\0":  # Arrow itself accepts a stream that stops between two batches
            raise DamagedError("is cut off")

    def _batches(self, file: Any, part: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        for batch in file:
            batch.validate(full=True)  # Arrow trusts offsets, and damaged ones would end the process
            yield from (batch.select(columns).slice(first, ROWS) for first in range(0, len(batch), ROWS))


class _NoImagesError(Exception):
    """The shard holds no images, but may name some."""


def read(source: str, found: Sequence[Parquet], options: Options) -> Pairs:
    with contextlib.suppress(_NoImagesError):
        return shards.read(source, found, options)

    def named() -> Iterator[Record]:
        for shard in dividing.shards_of(source, found, options.lane):
            try:
                yield from shard.paths(options, found[0])
            except DamagedError as error:
                raise InputError(f"{shard.path} {error}.") from None

    return records.read_loose(source, found[0].path.parent, named(), options)


def _only_paths(cells: list[Any]) -> bool:
    structs = [
        each for cell in cells for each in (cell if isinstance(cell, list) else [cell]) if isinstance(each, dict)
    ]
    return any(each.get("path") for each in structs) and not any(each.get("bytes") for each in structs)
