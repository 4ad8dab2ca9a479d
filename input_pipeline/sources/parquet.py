"""Parquet with the images in a column: as bytes, or in Hugging Face's struct of bytes and path."""

import contextlib
import posixpath
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from input_pipeline.dataset import Pairs
from input_pipeline.errors import BucketError, InputError
from input_pipeline.io import files
from input_pipeline.sources.common import records, shards, table
from input_pipeline.sources.common.records import Place, Record
from input_pipeline.sources.common.shards import DamagedError, Shard
from input_pipeline.sources.common.table import Options
from input_pipeline.sources.folders import loose_record, read_loose

ROWS = 128  # in memory at once: a row group may hold gigabytes


class Parquet(Shard):
    """A part is a row group. Its images are compressed together, so they are unpacked together, into the cache."""

    streamed = True

    def records(self, options: Options) -> Iterator[Record]:
        with self._file() as file:
            schema, number = file.schema_arrow, 0
            column = self._image_column(schema, options)
            others = [field.name for field in schema if field.name != column and _is_wanted(field)]
            for part in range(file.num_row_groups):
                start = 0
                for batch in file.iter_batches(ROWS, [part], [column, *others], use_threads=False):
                    for row in batch.to_pylist():
                        fields = records.flatten(row)
                        image = fields.pop(column, None) or fields.pop(f"{column}/bytes", None) or b""
                        name = fields.get(f"{column}/path") or records.name_of(fields, number)
                        yield Record(name, Place.of(image, start, part) if image else None, fields)
                        start, number = start + len(image), number + 1

    def image(self, part: int, start: int, size: int, options: Options) -> bytes:
        def unpack(images: IO[bytes]) -> None:
            with self._file() as file:
                column = self._image_column(file.schema_arrow, options)
                for batch in file.iter_batches(ROWS, [part], [column], use_threads=False):
                    for value in batch[0].to_pylist():
                        images.write((value["bytes"] if isinstance(value, dict) else value) or b"")

        return self.cache.read((self.key, options.image_column, part), unpack, start, size)

    @contextlib.contextmanager
    def _file(self) -> Iterator[pq.ParquetFile]:
        with self.open() as file:
            try:
                yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            except (pa.ArrowException, OSError) as error:
                if isinstance(error, BucketError) or getattr(error, "errno", None):
                    raise
                raise DamagedError("is cut off, damaged or not Parquet") from None

    def _image_column(self, schema: pa.Schema, options: Options) -> str:
        binary = [field.name for field in schema if _is_binary(field.type)]
        found = [name for name in binary if records.holds_image(name, options)]
        found = found if found or options.image_column else binary
        if len(found) > 1:
            raise InputError(f"{self.path} has {records.several_images(found)}.")
        if not found:
            named = f" named {options.image_column!r}" if options.image_column else ""
            raise _NoImagesError(
                f"{self.path} has no column of pictures{named}, as bytes or as paths. Its columns are: "
                f"{', '.join(schema.names)[:500]}. Name one with --config.data.image_column."
            )
        return found[0]

    def paths(self, options: Options, first: "Parquet") -> Iterator[Record]:
        """The records of a table that only names its images, with the names as seen from `first`'s folder."""
        folder = posixpath.relpath(posixpath.dirname(self.name), posixpath.dirname(first.name))
        with self._file() as file:
            header = file.schema_arrow.names
            column = header[table.find_columns(self.path, header, options).image]
            for number, row in enumerate(row for batch in file.iter_batches() for row in batch.to_pylist()):
                name = "".join(records.texts(row.pop(column), errors="replace")[:1])
                if name and folder != "." and not files.is_remote(name):
                    name = posixpath.normpath(posixpath.join(folder, name))
                yield loose_record(name, row) if name else Record(f"row {number}", None, row)


class _NoImagesError(InputError):
    pass


def read(source: str, found: list[Parquet], options: Options) -> Pairs:
    try:
        return shards.read(source, found, options)
    except _NoImagesError:
        with found[0]._file() as file:
            if not table.candidates(file.schema_arrow.names, "image", options):
                raise
    named = (record for shard in found for record in shard.paths(options, found[0]))
    try:
        return read_loose(source, found[0].path.parent, named, options)
    except DamagedError as error:
        raise InputError(f"A file of {source} {error}.") from None


def _is_binary(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" and _is_binary(field.type) for field in kind)
    if pa.types.is_dictionary(kind):
        return _is_binary(kind.value_type)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_wanted(field: pa.Field) -> bool:
    """All but embeddings, which would take longer to read than the rest."""
    return not pa.types.is_floating(getattr(field.type, "value_type", pa.null()))
