"""Reads and verifies an index's embeddings and columns, a chunk at a time or all at once."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.pairs import Indices
from lit_jax.search import layout
from lit_jax.search.layout import Embeddings, Lengths

Source = str | os.PathLike[str] | Embeddings


@contextlib.contextmanager
def as_input_error(name: str) -> Iterator[None]:
    """Reports any failure as the index's own, since damaged headers raise nearly anything inside NumPy and Arrow."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name} cannot be read: {' '.join(str(error).split())}") from None


class Reader:
    """A file of embeddings, or an array of them. Only a chunk of a file is in memory at a time.

    Attributes:
        name: what messages call it.
        about: the file's metadata, such as its `model` and `side`.
        schema: the table's columns. A bare array has none.
        checksums: those of the embeddings and of each row group, if the file has any.
    """

    def __init__(self, source: Source) -> None:
        self.name = "The index"
        self.about: dict[str, Any] = {}
        self.schema = pa.schema([])
        self.checksums: list[int] = []
        self._matrix: np.ndarray | None = None
        self._file: pq.ParquetFile | None = None
        if isinstance(source, str | os.PathLike):
            self.name = os.fspath(source)
            with as_input_error(self.name):
                self._open(files.path(self.name))
        else:
            with as_input_error(self.name):
                self._matrix = np.asarray(source)
        if self._matrix is not None:
            self._check_matrix(self._matrix)

    def __len__(self) -> int:
        if self._file is not None:
            return self._file.metadata.num_rows
        return len(np.asarray(self._matrix))

    def _open(self, path: Path) -> None:
        table = layout.table_of(path)
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if table.exists():
            self._open_table(table)
        if layout.is_array(path):
            self._matrix = np.lib.format.open_memmap(files.local(path), "r")
        elif not any(field.name == "embedding" and field.type.num_fields for field in self.schema):
            raise InputError(f"{path} has no column `embedding` of lists. Make an index with --mode=encode.")

    def _open_table(self, path: Path) -> None:
        self._file = pq.ParquetFile(files.local(path), pre_buffer=False)
        self.schema = self._file.schema_arrow
        metadata = self._file.metadata.metadata or {}
        self.about = json.loads(metadata.get(layout.ABOUT, "{}"))
        if self.about.get("format_version", 0) > layout.FORMAT_VERSION:
            raise InputError(f"{self.name} is in format {self.about['format_version']}, and needs a newer lit_jax.")
        # Checksums get into the schema only when a user saves a copy, which may have other rows.
        if layout.CHECKSUMS not in (self.schema.metadata or {}):
            self.checksums = [int(checksum) for checksum in metadata.get(layout.CHECKSUMS, b"").split()]

    def _check_matrix(self, matrix: np.ndarray) -> None:
        if matrix.ndim != 2 or matrix.dtype.kind != "f":
            found = f"{matrix.dtype} {list(matrix.shape)}"
            raise InputError(f"{self.name} must hold embeddings, as floats [rows, d], not {found}.")
        if len(matrix) != len(self):
            raise InputError(f"{self.name} has {len(matrix):,} rows, but the table beside it {len(self):,}.")

    def _verify(self, place: int, found: int) -> None:
        if place >= len(self.checksums) or self.checksums[place] != found:
            raise InputError(f"{self.name} is damaged: it does not match its checksums. Copy or encode it again.")

    def chunks(self, most: int = 0) -> Iterator[tuple[Embeddings, Lengths]]:
        """Yields all embeddings in order, with their lengths. Damage shows only after the last chunk.

        `most` is the number of rows that the caller could take at once. A file is read in smaller chunks regardless.
        """
        checksum = 0
        seen = 0
        with as_input_error(self.name):
            for stored in self._stored_chunks():
                with np.errstate(over="ignore", invalid="ignore"):
                    chunk = np.asarray(stored, np.float32)
                if self.checksums:
                    checksum = layout.embeddings_checksum(chunk, checksum)
                lengths = _lengths(chunk)
                finite = np.isfinite(lengths)
                if not finite.all():
                    raise InputError(f"{self.name} is not finite in row {seen + finite.argmin()}.")
                seen += len(chunk)
                if seen > len(self):
                    break
                yield chunk, lengths
            if seen != len(self):
                raise ValueError("its embeddings are not as many as its rows")
        if self.checksums:
            self._verify(0, checksum)

    def _stored_chunks(self) -> Iterator[np.ndarray]:
        if self._matrix is not None:
            for first in range(0, len(self._matrix), layout.CHUNK):
                yield self._matrix[first : first + layout.CHUNK]
        elif self._file is not None:
            for batch in self._file.iter_batches(layout.CHUNK, columns=["embedding"]):
                lists = batch["embedding"]
                if lists.null_count or len(lists.value_lengths().unique()) > 1:
                    raise InputError(f"{self.name} needs an embedding of one length in every row.")
                yield np.asarray(lists.flatten()).reshape(len(batch), -1)

    def read(self, names: Sequence[str], rows: Indices | None = None) -> pa.Table:
        """Reads the named columns, for all rows or for some in ascending order."""
        if self._file is None or not names:
            return pa.table({})
        with as_input_error(self.name):
            if rows is None:
                rows = np.arange(len(self))
            parts = [self.schema.empty_table().select(names)]
            first = 0
            for group in range(self._file.num_row_groups):
                end = first + self._file.metadata.row_group(group).num_rows
                wanted = rows[rows.searchsorted(first) : rows.searchsorted(end)]
                if len(wanted):
                    parts.append(self._read_group(self._file, group, first, names).take(wanted - first))
                first = end
            table = pa.concat_tables(parts)
            if len(table) != len(rows):
                raise ValueError("its row groups do not have its number of rows")
            return table

    def _read_group(self, file: pq.ParquetFile, group: int, first: int, names: Sequence[str]) -> pa.Table:
        if not self.checksums:
            return file.read_row_group(group, names)
        covered = layout.checksummed(self.schema)
        others = [name for name in names if name not in covered]
        table = file.read_row_group(group, covered + others)
        self._verify(1 + group, layout.group_checksum(table.select(covered), first))
        return table.select(names)


class InMemory:
    """All embeddings of a `Reader` and some of its columns, verified once. It needs the file no more."""

    def __init__(self, reader: Reader, names: Sequence[str]) -> None:
        self._matrix = np.zeros((0, 0), np.float32)
        self._lengths = np.zeros(0, np.float32)
        first = 0
        with as_input_error(reader.name):
            for chunk, lengths in reader.chunks():
                if first == 0:  # only now is the width known
                    self._matrix = np.empty((len(reader), chunk.shape[1]), np.float32)
                    self._lengths = np.empty(len(reader), np.float32)
                self._matrix[first : first + len(chunk)] = chunk
                self._lengths[first : first + len(chunk)] = lengths
                first += len(chunk)
        self._table = reader.read(names).combine_chunks()

    def __len__(self) -> int:
        return len(self._matrix)

    def chunks(self, most: int = layout.CHUNK) -> Iterator[tuple[Embeddings, Lengths]]:
        """Yields all embeddings in order, with their lengths, `most` rows at a time."""
        for first in range(0, len(self), most):
            yield self._matrix[first : first + most], self._lengths[first : first + most]

    def read(self, names: Sequence[str], rows: Indices | None = None) -> pa.Table:
        """Returns the named columns, for all rows or for some."""
        table = self._table.select(names)
        if rows is None:
            return table
        return table.take(rows)


def _lengths(rows: Embeddings) -> Lengths:
    """Returns Euclidean lengths, never zero. Where squares overflow or vanish in float32, it measures in float64."""
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("nd,nd->n", rows, rows))
        extreme = (lengths < 1e-12) | np.isinf(lengths)
        lengths[extreme] = np.linalg.norm(rows[extreme].astype(np.float64), axis=1)
    return lengths.clip(np.finfo(np.float32).tiny)
