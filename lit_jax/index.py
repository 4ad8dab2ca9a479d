"""Files of final embeddings, and exact search through them in bounded memory.

    NAME.parquet                    id, filepath, [caption,] embedding
    NAME.npy, NAME.ids.parquet      float32 [rows, d], and the same table without the embeddings

The table's metadata holds the format version, the side, and a digest of the weights that embedded that side.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float, Int

from input_pipeline.errors import InputError
from input_pipeline.io import files

FORMAT_VERSION = 1
CHUNK = 8192  # rows
QUERIES_AT_ONCE = 512

Embeddings = Float[np.ndarray, "n d"]


class Hit(NamedTuple):
    id: str | int  # the row's number, where the index has no ids
    cosine: float
    row: int
    filepath: str | None = None
    caption: str | None = None


def files_of(path: Path) -> list[Path]:
    """What an index takes on disk. The last is its table."""
    if path.suffix.lower() not in (".npy", ".parquet"):
        raise InputError(f"{path} must end in .parquet or .npy.")
    return [path, path.with_suffix(".ids.parquet")] if path.suffix.lower() == ".npy" else [path]


def write(path: Path, chunks: Iterable[tuple[pa.Table, Embeddings]], about: dict[str, str]) -> int:
    """Writes each chunk as it comes, and returns the number of rows. Nothing appears at `path` before the end."""
    *matrix, table_path = files_of(path)
    metadata = {"lit_jax": json.dumps({"format_version": FORMAT_VERSION, **about})}
    count, writer = 0, None
    with contextlib.ExitStack() as stack:
        array = stack.enter_context(files.atomic_write(path, "the embeddings")) if matrix else None
        file = stack.enter_context(files.atomic_write(table_path, "the embeddings"))
        for table, embeddings in chunks:
            count += len(embeddings)
            if array:
                _append(array, embeddings, count)
            else:
                lists = pa.FixedSizeListArray.from_arrays(embeddings.ravel(), embeddings.shape[1])
                table = table.append_column("embedding", lists)
            schema = table.schema.with_metadata(metadata)
            writer = writer or stack.enter_context(pq.ParquetWriter(file, schema, use_dictionary=False))
            writer.write_table(table)
    return count


def _append(file: IO[bytes], embeddings: Embeddings, total: int) -> None:
    """NumPy pads a header so that its length does not change with the number of rows."""
    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (total, embeddings.shape[1])}
    np.lib.format.write_array_header_1_0(file, header)
    file.seek(0, os.SEEK_END)
    file.write(embeddings.astype("<f4").tobytes())


class Index:
    """An array of embeddings, or a file of them. Only a chunk of a file is in memory at a time."""

    def __init__(self, source: str | os.PathLike[str] | Embeddings) -> None:
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The index"
        self.about: dict[str, Any] = {}
        self._matrix: np.ndarray | None = None
        self._table: pq.ParquetFile | None = None
        if isinstance(source, str | os.PathLike):
            self._open(files.path(os.fspath(source)))
        else:
            self._matrix = np.asarray(source)
        if self._matrix is not None:
            if self._matrix.ndim != 2 or self._matrix.dtype.kind != "f":
                found = f"{self._matrix.dtype} {list(self._matrix.shape)}"
                raise InputError(f"{self.name} must hold embeddings, as floats [rows, d], not {found}.")
            if self._table and (ids := self._table.metadata.num_rows) != len(self._matrix):
                raise InputError(f"{self.name} has {len(self._matrix):,} rows, but the table beside it {ids:,}.")

    def _open(self, path: Path) -> None:
        *matrix, table = files_of(path)
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        try:
            if matrix:
                self._matrix = np.lib.format.open_memmap(files.local(path), "r")
            if table.exists():
                self._table = pq.ParquetFile(files.local(table), pre_buffer=False)
                self.about = json.loads((self._table.metadata.metadata or {}).get(b"lit_jax", "{}"))
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read: {error}") from None
        if self.about.get("format_version", 0) > FORMAT_VERSION:
            raise InputError(f"{path} is in format {self.about['format_version']}, and needs a newer lit_jax.")
        lists = [field.name for field in self._table.schema_arrow if field.type.num_fields] if self._table else []
        if not matrix and "embedding" not in lists:
            raise InputError(f"{path} has no column `embedding` of lists. Make an index with --mode=encode.")

    def search(self, queries: Embeddings, k: int) -> list[list[Hit]]:
        """The `k` rows of highest cosine with each unit-length query, best first."""
        if k < 1:
            raise InputError(f"k must be at least 1, not {k}.")
        cosines, rows = self._nearest(queries, k)
        known = self._describe(np.unique(rows))
        return [
            [Hit(cosine=cosine, row=row, **{"id": row} | known.get(row, {})) for cosine, row in zip(*hits, strict=True)]
            for hits in zip(cosines.tolist(), rows.tolist(), strict=True)
        ]

    def _nearest(self, queries: Embeddings, k: int) -> tuple[Float[np.ndarray, "n k"], Int[np.ndarray, "n k"]]:
        cosines, rows, seen = np.zeros((len(queries), 0), np.float32), np.zeros((len(queries), 0), np.int64), 0
        blocks = np.array_split(queries, 1 + len(queries) // QUERIES_AT_ONCE)
        for chunk in self._chunks():
            if chunk.shape[1] != queries.shape[1]:
                raise InputError(f"{self.name} is {chunk.shape[1]} wide, but this model's space {queries.shape[1]}.")
            lengths = np.sqrt(np.einsum("nd,nd->n", chunk, chunk)).clip(1e-12)
            if not np.isfinite(lengths).all():
                raise InputError(f"{self.name} is not finite in row {seen + np.isfinite(lengths).argmin()}.")
            found, places = map(np.concatenate, zip(*(_top(q @ chunk.T / lengths, k) for q in blocks), strict=True))
            cosines, kept = _top(np.hstack([cosines, found]), k)
            rows = np.take_along_axis(np.hstack([rows, seen + places]), kept, axis=1)
            seen += len(chunk)
        order = np.lexsort((rows, -cosines))
        return np.take_along_axis(cosines, order, axis=1), np.take_along_axis(rows, order, axis=1)

    def _chunks(self) -> Iterator[Embeddings]:
        if self._matrix is not None:
            for first in range(0, len(self._matrix), CHUNK):
                yield np.asarray(self._matrix[first : first + CHUNK], np.float32)
        elif self._table:
            for batch in self._table.iter_batches(CHUNK, columns=["embedding"]):
                lists = batch["embedding"]
                if lists.null_count or len(lists.value_lengths().unique()) > 1:
                    raise InputError(f"{self.name} needs an embedding of one length in every row.")
                yield np.asarray(lists.flatten(), np.float32).reshape(len(batch), -1)

    def _describe(self, rows: Int[np.ndarray, " n"]) -> dict[int, dict[str, Any]]:
        """What the table says of some rows, given in ascending order. Reads only their row groups."""
        if self._table is None:
            return {}
        columns = [name for name in ("id", "filepath", "caption") if name in self._table.schema_arrow.names]
        known: dict[int, dict[str, Any]] = {}
        first = 0
        for group in range(self._table.num_row_groups if columns else 0):
            end = first + self._table.metadata.row_group(group).num_rows
            if len(here := rows[rows.searchsorted(first) : rows.searchsorted(end)]):
                records = self._table.read_row_group(group, columns).take(here - first).to_pylist()
                known |= zip(here.tolist(), records, strict=True)
            first = end
        return known


def _top(scores: Float[np.ndarray, "n m"], k: int) -> tuple[Float[np.ndarray, "n k"], Int[np.ndarray, "n k"]]:
    """Each row's highest scores and their columns, in no order."""
    k = min(k, scores.shape[1])
    columns = np.argpartition(scores, -k, axis=1)[:, -k:].copy()  # a view would keep the whole ranking alive
    return np.take_along_axis(scores, columns, axis=1), columns
