"""What every format yields: batches of rows, as Arrow columns of text under the source's own names."""

import functools
import hashlib
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from input_pipeline.io.columns import as_text
from input_pipeline.sources import columns
from input_pipeline.sources.cell_text import flatten, flatten_column, texts_of_arrow, texts_of_values
from input_pipeline.sources.options import Options

ROWS = 8192  # in a batch of records
MAX_COLUMNS = 1000  # past these, only those that may have a role are listed: nested keys can be ids without end

# Where an image lies in a shard. What `part` means is up to the format. The digest is of the image's bytes.
PLACE = np.dtype([("shard", "<i4"), ("part", "<i4"), ("start", "<i8"), ("size", "<i8"), ("digest", "<u8", 2)])
PLACE_TYPE = pa.binary(PLACE.itemsize)
NOWHERE = bytes(PLACE.itemsize)

NO_IMAGE = "no image"
UNREADABLE = "cannot be read"  # starts the fault of a row that may be whole, but that the disk did not give


class DamagedError(Exception):
    """Ends the reading of a shard. The rows before the damage count."""


class Batch(NamedTuple):
    """Consecutive rows of one file. A later batch of that file may have more columns, after those of the earlier ones.

    Attributes:
        cells: Each column is `TEXT` or `TEXTS`. An empty cell is "" or [], and null stands for anything that is not
            text. Nested fields are columns such as `item/sku`. A column that nothing will read may be all null.
        numbers: Each row's line or number, for messages. A row of several images is repeated for each, with its number.
        images: Each row's image by name, in a format that knows it without a column of paths.
        places: Each row's `PLACE`, in a format that holds the images themselves.
        faults: Why each row must be left out, or "".
    """

    cells: pa.Table
    numbers: Int[np.ndarray, " rows"]
    images: pa.Array | None = None
    places: pa.Array | None = None
    faults: pa.Array | None = None

    def take(self, rows: slice | Int[np.ndarray, " taken"]) -> "Batch":
        def of(column: Any) -> Any:
            if column is None:
                return None
            return column[rows] if isinstance(rows, slice) else column.take(rows)

        return Batch(*map(of, self))


class Record(NamedTuple):
    """One row of a `Batch`, for formats that are parsed in Python. Its fields are any values, nested or not."""

    fields: Mapping[str, Any]
    image: str | None = None
    place: bytes = NOWHERE
    fault: str = ""


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def place_of(image: bytes, start: int = 0, part: int = 0) -> bytes:
    """Packs a `PLACE`. Its shard is filled in when the shards are read together."""
    return struct.pack("<iiqq16s", 0, part, start, len(image), digest_of(image))


def of_records(numbered: Iterable[tuple[int, Record]], options: Options) -> Iterator[Batch]:
    """Gathers numbered records into batches."""
    header: dict[str, None] = {}
    is_read = functools.lru_cache(4 * MAX_COLUMNS)(lambda name: columns.may_have_role(name, options))

    def without_unread_fields() -> Iterator[tuple[int, Record]]:  # which may be large, as embeddings are
        for number, record in numbered:
            fields = flatten(record.fields)
            if not fields.keys() <= header.keys():
                header.update(dict.fromkeys(name for name in fields if len(header) < MAX_COLUMNS or is_read(name)))
            read = {name: value for name, value in fields.items() if is_read(name)}
            yield number, Record(read, record.image, record.place, record.fault)

    for chunk in _chunks(without_unread_fields()):
        row_numbers, records = zip(*chunk, strict=True)
        cells = [
            texts_of_values([record.fields.get(name) for record in records])
            if is_read(name)
            else pa.nulls(len(records))
            for name in header
        ]
        batch = Batch(pa.table(cells, [_encodable(name) for name in header]), np.array(row_numbers))
        if records[0].image is not None:
            batch = batch._replace(
                images=as_text(_encodable(record.image) for record in records),
                places=pa.array([record.place for record in records], PLACE_TYPE),
                faults=as_text(_encodable(record.fault) for record in records),
            )
        yield batch


def _chunks(numbered: Iterable[tuple[int, Record]]) -> Iterator[list[tuple[int, Record]]]:
    chunk = []
    try:
        for item in numbered:
            chunk.append(item)
            if len(chunk) == ROWS:
                yield chunk
                chunk = []
    except DamagedError:
        if chunk:
            yield chunk
        raise
    if chunk:
        yield chunk


def cells_of_arrow(table: pa.RecordBatch, options: Options) -> pa.Table:
    """Turns Arrow columns of any type into the cells of a `Batch`, spelled just as `of_records` spells them."""
    names, cells = [], []
    for field, whole in zip(table.schema, table.columns, strict=True):
        for name, column in flatten_column(field.name, whole):
            names.append(name)
            cells.append(texts_of_arrow(column) if columns.may_have_role(name, options) else pa.nulls(len(column)))
    return pa.table(cells, names)


def several_images(fields: Sequence[str]) -> str:
    return f"several images: {', '.join(fields)}; name one with --config.data.image_column={fields[0]}"


def _encodable(name: str) -> str:
    return name.encode(errors="replace").decode()
