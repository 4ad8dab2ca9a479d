"""Parquet and Arrow files, with the images in a column: as bytes, as paths, or in Hugging Face's struct of both."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from input_pipeline.errors import InputError, StorageError
from input_pipeline.io import files
from input_pipeline.io.columns import as_text
from input_pipeline.io.disk_cache import DiskCache
from input_pipeline.sources import batch, columns, image_lists, rows
from input_pipeline.sources.batch import NO_IMAGE, NOWHERE, PLACE_TYPE, Batch, DamagedError
from input_pipeline.sources.cell_text import TEXT, texts_of_arrow
from input_pipeline.sources.columns import ColumnError
from input_pipeline.sources.formats import hugging_face
from input_pipeline.sources.options import Options
from input_pipeline.sources.shards import Shard
from input_pipeline.sources.tables import Table

ROWS_WITH_IMAGES = 128  # in memory at once: a row group may hold gigabytes


class _Opened(NamedTuple):
    reader: Any
    schema: pa.Schema
    parts: int


class Parquet(Shard):
    """A part is a row group. Its images are compressed together, so they are unpacked together, into the cache."""

    FORMAT = "Parquet"
    streamed = True

    def as_table(self) -> Table:
        """Reads the file as one that only names its images."""
        return Table(self.path, self._batches_of_paths, "row", keeps_spelling=True)

    def _batches_of_paths(self, options: Options) -> Iterator[Batch]:
        with self._open() as file:
            first = 1
            for _, table in self._tables(file, options, batch.ROWS):
                yield Batch(batch.cells_of_arrow(table, options), np.arange(first, first + len(table)))
                first += len(table)

    def batches(self, options: Options) -> Iterator[Batch]:
        with self._open() as file:
            image_columns = self._image_columns(file.schema, options)
            first, ends = 0, [0] * file.parts  # how many bytes of images each part has had so far
            for part, table in self._tables(file, options, ROWS_WITH_IMAGES):
                numbers = np.arange(first, first + len(table))
                without_images = _with_paths_for_images(table.drop_columns(image_columns[1:]), image_columns[0])
                cells = batch.cells_of_arrow(without_images, options)
                name_of_row = _names(cells, f"{image_columns[0]}/path", numbers).to_pylist()
                taken, names, places, faults = [], [], [], []
                for row, contents in enumerate(self._contents(table, image_columns)):
                    for count, (image, fault) in enumerate(contents, 1):
                        taken.append(row)
                        names.append(name_of_row[row] if count == 1 else f"{name_of_row[row]}/{count}")
                        places.append(batch.place_of(image, ends[part], part) if image else NOWHERE)
                        faults.append(fault)
                        ends[part] += len(image)
                if len(taken) > len(table):
                    cells = cells.take(taken)
                yield Batch(cells, numbers[taken], as_text(names), pa.array(places, PLACE_TYPE), as_text(faults))
                first += len(table)

    def image(self, part: int, start: int, size: int, options: Options) -> bytes:
        def unpack(images: IO[bytes]) -> None:
            with contextlib.suppress(DamagedError), self._open() as file:  # the index ends at the damage too
                image_columns = self._image_columns(file.schema, options)
                for table in self._read(file.reader, part, image_columns, ROWS_WITH_IMAGES):
                    images.writelines(image for row in self._contents(table, image_columns) for image, _ in row)

        return self.cache.read((self.key, options.image_column, part, "all images"), unpack, start, size)

    def holds_images(self, options: Options) -> bool:
        """False for a file that has no column of bytes, or that starts with structs which have only their path."""
        with self._open() as file:
            if not _columns_of_bytes(file.schema, options):
                return False
            column = self._image_columns(file.schema, options)[0]
            tables = self._read(file.reader, 0, [column], ROWS_WITH_IMAGES) if file.parts else iter(())
            cells: list[Any] = next((table[0].to_pylist() for table in tables), [])
        items = [item for cell in cells for item in (cell if isinstance(cell, list) else [cell])]
        structs = [item for item in items if isinstance(item, dict)]
        return any(each.get("bytes") for each in structs) or not any(each.get("path") for each in structs)

    def _tables(self, file: _Opened, options: Options, size: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yields the rows, `size` at a time, each time with their part."""
        classes, light = hugging_face.class_names(file.schema, options), hugging_face.without_embeddings(file.schema)
        wanted = [name for name in file.schema.names if name in light or name in options.keep_columns]
        for part in range(file.parts):
            for table in self._read(file.reader, part, wanted, size):
                yield part, hugging_face.with_class_names(table, classes)

    def _contents(self, table: pa.RecordBatch, image_columns: list[str]) -> Iterator[list[tuple[bytes, str]]]:
        """Yields the `_content` of each row's images."""
        for cells in zip(*(table[name].to_pylist() for name in image_columns), strict=True):
            yield [self._content(image) for image in image_lists.of_row(cells)] or [(b"", NO_IMAGE)]

    def _content(self, image: bytes | str) -> tuple[bytes, str]:
        """Returns an image's bytes, or else why it has none. Among rows with bytes, some may have only a path."""
        try:
            if isinstance(image, str):
                image = files.read_bytes(files.path(image) if "://" in image else self.path.parent / image)
        except StorageError:
            raise
        except InputError as error:
            return b"", str(error).rstrip(".")
        except (OSError, ValueError):
            return b"", "no bytes, and no file at its path"
        return (image, "") if image else (b"", NO_IMAGE)

    def _image_columns(self, schema: pa.Schema, options: Options) -> list[str]:
        found = _columns_of_bytes(schema, options)
        if not found:
            raise ColumnError(f"{self.path} has no column of images, although the first shard has one.")
        binary = [field.name for field in schema if hugging_face.holds_bytes(field.type)]
        of_one_item = [binary[place] for place in columns.with_further_images(binary, binary.index(found[0]))]
        if not set(found) <= set(of_one_item):
            raise InputError(f"{self.path} has {batch.several_images(found)}.")
        return found if options.image_column else of_one_item

    @contextlib.contextmanager
    def _open(self) -> Iterator[_Opened]:
        with self.open() as file:
            try:
                yield self._parse(file)
            except (pa.ArrowException, OSError, UnicodeError, OverflowError, KeyError) as error:
                if isinstance(error, StorageError) or getattr(error, "errno", None):
                    raise
                raise DamagedError(f"is cut off, damaged or not {self.FORMAT}") from None

    def _parse(self, file: IO[bytes]) -> _Opened:
        parsed = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        return _Opened(parsed, parsed.schema_arrow, parsed.num_row_groups)

    def _read(self, reader: Any, part: int, names: list[str], size: int) -> Iterator[pa.RecordBatch]:
        for table in reader.iter_batches(size, [part], names, use_threads=False):
            table.validate(full=True)  # a text that is not UTF-8 would otherwise fail much later
            yield table


class Arrow(Parquet):
    """Arrow's stream format, which `save_to_disk` writes, or its file format. The whole shard is one part."""

    FORMAT = "Arrow"

    def _parse(self, file: IO[bytes]) -> _Opened:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        if is_file:
            reader = pa.ipc.open_file(file)
            return _Opened(map(reader.get_batch, range(reader.num_record_batches)), reader.schema, 1)
        reader = pa.ipc.open_stream(file)
        return _Opened(self._to_the_end(reader, file), reader.schema, 1)

    def _to_the_end(self, reader: pa.RecordBatchReader, file: IO[bytes]) -> Iterator[pa.RecordBatch]:
        yield from reader
        file.seek(-8, 2)
        if file.read(8) != b"\xff\xff\xff\xff\0\0\0\0":  # Arrow itself accepts a stream that stops between two batches
            raise DamagedError("is cut off")

    def _read(self, reader: Any, part: int, names: list[str], size: int) -> Iterator[pa.RecordBatch]:
        for table in reader:
            table.validate(full=True)  # Arrow trusts offsets, and damaged ones would end the process
            for first in range(0, len(table), size):
                yield table.select(names).slice(first, size)


SHARDS: dict[str | None, type[Parquet]] = {"parquet": Parquet, "arrow": Arrow}


def hold_images(kind: str | None, found: Mapping[Path, files.Stamp], options: Options) -> bool:
    """Tells by the first undamaged file whether these hold their images, or only name them."""
    for path, stamp in found.items():
        with contextlib.suppress(DamagedError):
            return _holds_images(SHARDS[kind](path, stamp), options)
    return True  # reading them as shards reports the damage


def _holds_images(shard: Parquet, options: Options) -> bool:
    """The answer is cached with the indexes, so that opening a source again fetches nothing."""
    key = ("holds images", shard.key, options.image_column)
    (answer,) = DiskCache.indexes(None).arrays(key, lambda: [np.array([shard.holds_images(options)], np.int8)])
    return bool(answer[0])


def _columns_of_bytes(schema: pa.Schema, options: Options) -> list[str]:
    """Lists the columns that may hold the images: those with a name for it or else, unless one is named, any."""
    binary = [field.name for field in schema if hugging_face.holds_bytes(field.type)]
    named = [name for name in binary if columns.holds_image(name, options)]
    if named or options.image_column:
        return named
    return [name for name in binary if "list" not in str(schema.field(name).type)] or binary


def _with_paths_for_images(table: pa.RecordBatch, column: str) -> pa.RecordBatch:
    """Drops the column of images. If they are structs, their paths stay, as `image/path`."""
    others = table.drop_columns(column)
    item_type = getattr(table[column].type, "value_type", table[column].type)
    if not pa.types.is_struct(item_type) or "path" not in item_type.names:
        return others
    if item_type == table[column].type:
        return others.append_column(f"{column}/path", pc.struct_field(table[column], "path"))
    return others.append_column(f"{column}/path", texts_of_arrow(table[column]))


def _names(cells: pa.Table, path_column: str, numbers: np.ndarray) -> pa.Array:
    """Names each row by its image's path, or by a column such as `key`, or else by its number."""
    names = pa.array(numbers).cast(TEXT)
    for column in reversed((path_column, *columns.NAME_FIELDS)):
        if column in cells.column_names:
            own = rows.first_items(cells[column].combine_chunks()).fill_null("")
            names = pc.if_else(pc.equal(own, ""), names, own)
    return names
