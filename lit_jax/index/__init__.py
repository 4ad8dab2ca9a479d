"""Files of final embeddings, and exact search through them in bounded memory.

    NAME.parquet                    id, filepath, [caption,] embedding
    NAME.npy, NAME.ids.parquet      float32 [rows, d], and the same table without the embeddings

The table's metadata holds the format version, the side, and a digest of the weights that embedded that side.
Another key holds checksums, which a search verifies as it reads: one of all embeddings, and one of each row group's
other columns. Files of the first release, and tables that a user has saved anew, have none.
"""

import contextlib
import json
import numbers
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float, Int

from input_pipeline.errors import InputError
from input_pipeline.io import checksums, columns, files

FORMAT_VERSION = 1
CHUNK = 8192  # rows
QUERIES_AT_ONCE = 512
COLUMNS = ("id", "filepath", "caption")
_CHECKSUMS = b"lit_jax.checksums"

Embeddings = Float[np.ndarray, "n d"]


class Hit(NamedTuple):
    """A row that a search found."""

    id: str | int  # the row's number, where the index has no ids
    cosine: float
    row: int
    filepath: str | None = None
    caption: str | None = None


def files_of(path: Path) -> list[Path]:
    """The files of the index at `path`. The last is its table."""
    if path.suffix.lower() not in (".npy", ".parquet"):
        raise InputError(f"{path} must end in .parquet or .npy.")
    return [path, path.with_suffix(".ids.parquet")] if path.suffix.lower() == ".npy" else [path]


def write(path: Path, chunks: Iterable[tuple[pa.Table, Embeddings]], about: dict[str, str]) -> int:
    """Writes each chunk as it comes, and returns the number of rows. Nothing appears at `path` before the end."""
    *matrix, table_path = files_of(path)
    metadata = {"lit_jax": json.dumps({"format_version": FORMAT_VERSION, **about})}
    count, writer, of_embeddings, of_groups = 0, None, 0, []
    with contextlib.ExitStack() as stack:
        array = stack.enter_context(files.atomic_write(path, "the embeddings")) if matrix else None
        file = stack.enter_context(files.atomic_write(table_path, "the embeddings"))
        for table, embeddings in chunks:
            embeddings = np.asarray(embeddings, "<f4")
            of_embeddings = zlib.crc32(checksums.of_rows(embeddings).data, of_embeddings)
            of_groups.append(_group_checksum(table, count))
            count += len(embeddings)
            if array:
                _append(array, embeddings, count)
            else:
                lists = pa.FixedSizeListArray.from_arrays(embeddings.ravel(), embeddings.shape[1])
                table = table.append_column("embedding", lists)
            schema = table.schema.with_metadata(metadata)
            writer = writer or stack.enter_context(
                pq.ParquetWriter(file, schema, use_dictionary=False, write_page_checksum=True)
            )
            writer.write_table(table, row_group_size=len(table) or 1)
        if writer:  # outside the schema, so that it does not follow the rows into a filtered copy
            writer.add_key_value_metadata({_CHECKSUMS: " ".join(map(str, [of_embeddings, *of_groups]))})
    return count


def _group_checksum(table: pa.Table, first: int) -> int:
    """A checksum of a row group's ids, paths and captions, and of the number of its first row."""
    crc = zlib.crc32(str(first).encode())
    for name in (name for name in COLUMNS if name in table.column_names):
        for part in (name.encode(), *columns.buffers(table[name])):
            crc = zlib.crc32(part, crc)  # type: ignore[arg-type]
    return crc


def _append(file: IO[bytes], embeddings: Embeddings, total: int) -> None:
    """Adds rows to an .npy file. NumPy pads a header so that its length does not change with the number of rows."""
    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (total, embeddings.shape[1])}
    np.lib.format.write_array_header_1_0(file, header)
    file.seek(0, os.SEEK_END)
    file.write(embeddings.tobytes())


def check_k(k: object) -> None:
    if isinstance(k, bool) or not isinstance(k, numbers.Integral) or int(k) < 1:
        raise InputError(f"k must be a whole number of at least 1, not {k!r:.40}.")


class Index:
    """An array of embeddings, or a file of them. Only a chunk of a file is in memory at a time."""

    def __init__(self, source: str | os.PathLike[str] | Embeddings) -> None:
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The index"
        self.about: dict[str, Any] = {}
        self._matrix: np.ndarray | None = None
        self._table: pq.ParquetFile | None = None
        self._checksums: list[int] = []
        with self._reading():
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
        if matrix:
            self._matrix = np.lib.format.open_memmap(files.local(path), "r")
        if table.exists():
            self._table = pq.ParquetFile(files.local(table), pre_buffer=False)
            metadata = self._table.metadata.metadata or {}
            self.about = json.loads(metadata.get(b"lit_jax", "{}"))
            if _CHECKSUMS not in (self._table.schema_arrow.metadata or {}):  # where only a user's copy has them
                self._checksums = [int(checksum) for checksum in metadata.get(_CHECKSUMS, b"").split()]
        if self.about.get("format_version", 0) > FORMAT_VERSION:
            raise InputError(f"{path} is in format {self.about['format_version']}, and needs a newer lit_jax.")
        lists = [field.name for field in self._table.schema_arrow if field.type.num_fields] if self._table else []
        if not matrix and "embedding" not in lists:
            raise InputError(f"{path} has no column `embedding` of lists. Make an index with --mode=encode.")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # damaged headers raise nearly anything from inside NumPy and Arrow
            raise InputError(f"{self.name} cannot be read: {' '.join(str(error).split())}") from None

    def _verify(self, place: int, found: int) -> None:
        if self._checksums and self._checksums[place : place + 1] != [found]:
            raise InputError(f"{self.name} is damaged: it does not match its checksums. Copy or encode it again.")

    def search(self, queries: Embeddings, k: int) -> list[list[Hit]]:
        """The `k` rows of highest cosine with each unit-length query, best first."""
        check_k(k)
        if not np.isfinite(queries).all():
            raise InputError("The queries' embeddings are not finite.")
        cosines, rows = self._nearest(queries, int(k))
        with self._reading():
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
            lengths = _lengths(chunk)
            if not np.isfinite(lengths).all():
                raise InputError(f"{self.name} is not finite in row {seen + np.isfinite(lengths).argmin()}.")
            found, places = map(np.concatenate, zip(*(_top(q @ chunk.T / lengths, k) for q in blocks), strict=True))
            cosines, kept = _top(np.hstack([cosines, found]), k)
            rows = np.take_along_axis(np.hstack([rows, seen + places]), kept, axis=1)
            seen += len(chunk)
        order = np.lexsort((rows, -cosines))
        return np.take_along_axis(cosines, order, axis=1), np.take_along_axis(rows, order, axis=1)

    def _chunks(self) -> Iterator[Embeddings]:
        crc = 0
        with self._reading():
            for chunk in self._stored_chunks():
                with np.errstate(over="ignore"):
                    chunk = np.asarray(chunk, np.float32)
                if self._checksums:
                    crc = zlib.crc32(checksums.of_rows(chunk).data, crc)
                yield chunk
        self._verify(0, crc)

    def _stored_chunks(self) -> Iterator[np.ndarray]:
        if self._matrix is not None:
            for first in range(0, len(self._matrix), CHUNK):
                yield self._matrix[first : first + CHUNK]
        elif self._table:
            for batch in self._table.iter_batches(CHUNK, columns=["embedding"]):
                lists = batch["embedding"]
                if lists.null_count or len(lists.value_lengths().unique()) > 1:
                    raise InputError(f"{self.name} needs an embedding of one length in every row.")
                yield np.asarray(lists.flatten()).reshape(len(batch), -1)

    def _describe(self, rows: Int[np.ndarray, " n"]) -> dict[int, dict[str, Any]]:
        """What the table says of some rows, given in ascending order. Reads only their row groups."""
        if self._table is None:
            return {}
        names = [name for name in COLUMNS if name in self._table.schema_arrow.names]
        known: dict[int, dict[str, Any]] = {}
        first = 0
        for group in range(self._table.num_row_groups):
            end = first + self._table.metadata.row_group(group).num_rows
            if len(here := rows[rows.searchsorted(first) : rows.searchsorted(end)]):
                table = self._table.read_row_group(group, names)
                if self._checksums:
                    self._verify(1 + group, _group_checksum(table, first))
                known |= zip(here.tolist(), table.take(here - first).to_pylist() if names else (), strict=bool(names))
            first = end
        if names and len(known) < len(rows):
            raise ValueError("its row groups have too few rows")
        return known


def _lengths(rows: Embeddings) -> Float[np.ndarray, " n"]:
    """Euclidean lengths, never zero. Rows whose squares overflow or vanish in float32 are measured in float64."""
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("nd,nd->n", rows, rows))
        extreme = (lengths < 1e-12) | np.isinf(lengths)
        lengths[extreme] = np.linalg.norm(rows[extreme].astype(np.float64), axis=1)
    return lengths.clip(np.finfo(np.float32).tiny)


def _top(scores: Float[np.ndarray, "n m"], k: int) -> tuple[Float[np.ndarray, "n k"], Int[np.ndarray, "n k"]]:
    """Each row's highest scores and their columns, in no order."""
    k = min(k, scores.shape[1])
    columns = np.argpartition(scores, -k, axis=1)[:, -k:].copy()  # a view would keep the whole ranking alive
    return np.take_along_axis(scores, columns, axis=1), columns
