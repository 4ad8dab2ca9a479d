"""Exact search through final embeddings: an array, or a file that --mode=encode wrote."""

import contextlib
import json
import numbers
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Bool, Float, Int

from input_pipeline.errors import InputError
from input_pipeline.io import checksums, files
from lit_jax.search import hubs
from lit_jax.search.filters import Condition
from lit_jax.search.layout import (
    CHECKSUMS,
    FORMAT_VERSION,
    INTERNAL,
    NAMES,
    Embeddings,
    files_of,
    group_checksum,
    write,
)

__all__ = ["CHUNK", "Hit", "Index", "check_k", "files_of", "open_index", "write"]

CHUNK = 8192  # rows
QUERIES_AT_ONCE = 512
_CONDITIONS_KEPT = 32

Source = str | os.PathLike[str] | Embeddings
Lengths = Float[np.ndarray, " n"]


class _Fields(NamedTuple):
    id: str | int  # text in every encoded file. The row's number, where the index has no ids.
    cosine: float
    row: int
    filepath: str | None = None
    caption: str | None = None


class Hit(_Fields):
    """A row that a search found. It unpacks as (id, cosine, row, filepath, caption).

    Attributes:
        score: what it was ranked by: the cosine, less the row's bias under hub correction.
        columns: its cells of data.keep_columns, by name.
    """

    score: float
    columns: Mapping[str, Any]


def check_k(k: object) -> None:
    if isinstance(k, bool) or not isinstance(k, numbers.Integral) or int(k) < 1:
        raise InputError(f"k must be a whole number of at least 1, not {k!r:.40}.")


def open_index(source: Source, *, hub_reference: Embeddings | None = None) -> "Index":
    """Reads an index into memory, for `Model.search`, which then reads no file.

    Args:
        source: a file that --mode=encode wrote, or an array of embeddings.
        hub_reference: embeddings of training queries, from which each row's bias for hub correction is computed.
            By default the biases are the file's, if it has any.

    Raises:
        InputError: if the index is missing, damaged or not finite.
    """
    index = Index(source)
    index.load()
    if hub_reference is not None:
        index.fit_hub_bias(hub_reference)
    return index


class Index:
    """An array of embeddings, or a file of them. Until `load`, only a chunk of a file is in memory at a time.

    Attributes:
        about: the file's metadata, such as its `model` and `side`.
        columns: the names of the columns that a filter can use.
    """

    def __init__(self, source: Source) -> None:
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The index"
        self.about: dict[str, Any] = {}
        self._names: list[str] = []  # of the table's columns, but for the embeddings
        self._matrix: np.ndarray | None = None
        self._file: pq.ParquetFile | None = None
        self._checksums: list[int] = []
        self._table: pa.Table | None = None  # this and the lengths, once loaded
        self._lengths: Lengths | None = None
        self._bias: hubs.Bias | None = None
        self._met: dict[Condition, Bool[np.ndarray, " rows"]] = {}
        with self._reading():
            if isinstance(source, str | os.PathLike):
                self._open(files.path(os.fspath(source)))
            else:
                self._matrix = np.asarray(source)
        self.columns = [name for name in self._names if name not in INTERNAL]
        if self._matrix is not None:
            if self._matrix.ndim != 2 or self._matrix.dtype.kind != "f":
                found = f"{self._matrix.dtype} {list(self._matrix.shape)}"
                raise InputError(f"{self.name} must hold embeddings, as floats [rows, d], not {found}.")
            if self._file and (ids := self._file.metadata.num_rows) != len(self._matrix):
                raise InputError(f"{self.name} has {len(self._matrix):,} rows, but the table beside it {ids:,}.")

    def __len__(self) -> int:
        return self._file.metadata.num_rows if self._file else len(np.asarray(self._matrix))

    def _open(self, path: Path) -> None:
        *matrix, table = files_of(path)
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if matrix:
            self._matrix = np.lib.format.open_memmap(files.local(path), "r")
        if table.exists():
            self._file = pq.ParquetFile(files.local(table), pre_buffer=False)
            metadata = self._file.metadata.metadata or {}
            self.about = json.loads(metadata.get(b"lit_jax", "{}"))
            if CHECKSUMS not in (self._file.schema_arrow.metadata or {}):  # where only a user's copy has them
                self._checksums = [int(checksum) for checksum in metadata.get(CHECKSUMS, b"").split()]
        if self.about.get("format_version", 0) > FORMAT_VERSION:
            raise InputError(f"{path} is in format {self.about['format_version']}, and needs a newer lit_jax.")
        fields = list(self._file.schema_arrow) if self._file else []
        if not matrix and not any(field.name == "embedding" and field.type.num_fields for field in fields):
            raise InputError(f"{path} has no column `embedding` of lists. Make an index with --mode=encode.")
        self._names = [x.name for x in fields if not x.type.num_fields and "binary" not in str(x.type)]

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

    def load(self) -> None:
        """Reads and verifies everything once, and lets go of the file."""
        matrix, lengths, first = np.zeros((0, 0), np.float32), np.zeros(len(self), np.float32), 0
        for chunk, measured in self.chunks():
            with self._reading():
                matrix = matrix if first else np.empty((len(self), chunk.shape[1]), np.float32)
                matrix[first : first + len(chunk)], lengths[first : first + len(chunk)] = chunk, measured
            first += len(chunk)
        self._table = self.read([name for name in self._names if name != "fingerprint"]).combine_chunks()
        self._matrix, self._lengths, self._file = matrix, lengths, None

    def fit_hub_bias(self, reference: Embeddings) -> None:
        """Computes each row's bias for hub correction, from the embeddings of training queries."""
        side = "text" if self.about.get("side") == "text" else "image"
        parts = (hubs.bias(chunk / lengths[:, None], reference, side) for chunk, lengths in self.chunks())
        self._bias = np.concatenate([np.zeros(0, np.float32), *parts])
        self.about.pop("hub_weights", None)

    @property
    def hub_bias(self) -> hubs.Bias:
        """What hub correction takes from each row's cosine."""
        if self._bias is None:
            if "hub_bias" not in self._names:
                raise InputError(
                    f"{self.name} has no biases for hub correction. Add them with --mode=encode --update "
                    "--config.eval.hub_reference=TRAINING_PAIRS, or give open_index a hub_reference."
                )
            with self._reading():
                bias = self.read(["hub_bias"])[0].to_numpy().astype(np.float32)
                if not np.isfinite(bias).all():
                    raise ValueError("its hub_bias is not finite")
            self._bias = bias
        return self._bias

    def search(
        self, queries: Embeddings, k: int, *, filter: str | Sequence[str] = (), hub_correction: bool = False
    ) -> list[list[Hit]]:
        """The `k` best rows for each unit-length query, best first. `Model.search` describes the options."""
        check_k(k)
        if not np.isfinite(queries).all():
            raise InputError("The queries' embeddings are not finite.")
        bias = self.hub_bias if hub_correction else None
        scores, rows = self._nearest(np.asarray(queries, np.float32), int(k), self._meeting(filter), bias)
        known = self._describe(np.unique(rows))

        def hit(score: float, row: int) -> Hit:
            cells = {"id": row} | known.get(row, {})
            cosine = score if bias is None else score + float(bias[row])
            found = Hit(cosine=cosine, row=row, **{name: cells.pop(name, None) for name in NAMES})  # type: ignore
            found.score, found.columns = score, cells
            return found

        return [list(map(hit, *hits)) for hits in zip(scores.tolist(), rows.tolist(), strict=True)]

    def _meeting(self, filter: str | Sequence[str] | None) -> Bool[np.ndarray, " rows"] | None:
        """The rows that meet every condition, or None if there is no condition."""
        listed: Sequence[Any] = filter if isinstance(filter, list | tuple) else [] if filter is None else [filter]
        conditions, met = [Condition.parse(text, self.columns) for text in listed], self._met
        if new := [condition for condition in conditions if condition not in met]:
            table = self.read(list({condition.column for condition in new}))
            with self._reading():
                met = met | {condition: condition.holds(table[condition.column]) for condition in new}
            self._met = dict(list(met.items())[-_CONDITIONS_KEPT:])  # replaced whole, since threads may share it
        return np.logical_and.reduce([met[condition] for condition in conditions]) if conditions else None

    def _nearest(
        self, queries: Embeddings, k: int, allowed: Bool[np.ndarray, " rows"] | None, bias: hubs.Bias | None
    ) -> tuple[Float[np.ndarray, "n k"], Int[np.ndarray, "n k"]]:
        scores, rows, seen = np.zeros((len(queries), 0), np.float32), np.zeros((len(queries), 0), np.int64), 0
        blocks = np.array_split(queries, 1 + len(queries) // QUERIES_AT_ONCE)
        for chunk, lengths in self.chunks(CHUNK * max(1, QUERIES_AT_ONCE // max(1, len(queries)))):
            if chunk.shape[1] != queries.shape[1]:
                raise InputError(f"{self.name} is {chunk.shape[1]} wide, but this model's space {queries.shape[1]}.")
            here = slice(seen, seen + len(chunk))
            chosen, tops = slice(None) if allowed is None else np.flatnonzero(allowed[here]), []
            for block in blocks:
                found = block @ chunk.T
                found /= lengths
                tops.append(_top((found if bias is None else found - bias[here])[:, chosen], k))
            found, places = map(np.concatenate, zip(*tops, strict=True))
            places = places if isinstance(chosen, slice) else chosen[places]
            scores, kept = _top(np.hstack([scores, found]), k)
            rows = np.take_along_axis(np.hstack([rows, seen + places]), kept, axis=1)
            seen += len(chunk)
        order = np.lexsort((rows, -scores))
        return np.take_along_axis(scores, order, axis=1), np.take_along_axis(rows, order, axis=1)

    def chunks(self, once_loaded: int = CHUNK) -> Iterator[tuple[Embeddings, Lengths]]:
        """All embeddings in order, with their lengths. Damage shows only after the last chunk."""
        if self._matrix is not None and self._lengths is not None:
            for first in range(0, len(self), once_loaded):
                yield self._matrix[first : first + once_loaded], self._lengths[first : first + once_loaded]
            return
        crc = seen = 0
        with self._reading():
            for chunk in self._stored_chunks():
                with np.errstate(over="ignore", invalid="ignore"):
                    chunk = np.asarray(chunk, np.float32)
                if self._checksums:
                    crc = zlib.crc32(checksums.of_rows(chunk).data, crc)
                if not np.isfinite(lengths := _lengths(chunk)).all():
                    raise InputError(f"{self.name} is not finite in row {seen + np.isfinite(lengths).argmin()}.")
                if (seen := seen + len(chunk)) > len(self):
                    break
                yield chunk, lengths
            if seen != len(self):
                raise ValueError("its embeddings are not as many as its rows")
        self._verify(0, crc)

    def _stored_chunks(self) -> Iterator[np.ndarray]:
        if self._matrix is not None:
            for first in range(0, len(self._matrix), CHUNK):
                yield self._matrix[first : first + CHUNK]
        elif self._file:
            for batch in self._file.iter_batches(CHUNK, columns=["embedding"]):
                lists = batch["embedding"]
                if lists.null_count or len(lists.value_lengths().unique()) > 1:
                    raise InputError(f"{self.name} needs an embedding of one length in every row.")
                yield np.asarray(lists.flatten()).reshape(len(batch), -1)

    def read(self, names: Sequence[str], rows: Int[np.ndarray, " n"] | None = None) -> pa.Table:
        """Those of the named columns that the index has, for all rows or for some in ascending order."""
        names = [name for name in names if name in self._names]
        if not names:
            return pa.table({})
        if self._table is not None:
            return self._table.select(names) if rows is None else self._table.select(names).take(rows)
        assert self._file is not None
        with self._reading():
            parts, first = [self._file.schema_arrow.empty_table().select(names)], 0
            for group in range(self._file.num_row_groups):
                end = first + self._file.metadata.row_group(group).num_rows
                here = None if rows is None else rows[rows.searchsorted(first) : rows.searchsorted(end)] - first
                if here is None or len(here):
                    table = self._file.read_row_group(group, self._names if self._checksums else names)
                    if self._checksums:
                        self._verify(1 + group, group_checksum(table, first))
                    parts.append(table.select(names) if here is None else table.select(names).take(here))
                first = end
            if sum(map(len, parts)) != len(self if rows is None else rows):
                raise ValueError("its row groups do not have its number of rows")
            return pa.concat_tables(parts)

    def _describe(self, rows: Int[np.ndarray, " n"]) -> dict[int, dict[str, Any]]:
        with self._reading():
            return dict(zip(rows.tolist(), self.read(self.columns, rows).to_pylist(), strict=bool(self.columns)))


def _lengths(rows: Embeddings) -> Lengths:
    """Euclidean lengths, never zero. Rows whose squares overflow or vanish in float32 are measured in float64."""
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("nd,nd->n", rows, rows))
        extreme = (lengths < 1e-12) | np.isinf(lengths)
        lengths[extreme] = np.linalg.norm(rows[extreme].astype(np.float64), axis=1)
    return lengths.clip(np.finfo(np.float32).tiny)


def _top(scores: Float[np.ndarray, "n m"], k: int) -> tuple[Float[np.ndarray, "n k"], Int[np.ndarray, "n k"]]:
    """Each row's highest scores and their columns, in no order."""
    if k >= scores.shape[1]:
        return scores, np.broadcast_to(np.arange(scores.shape[1]), scores.shape)
    columns = np.argpartition(scores, -k, axis=1)[:, -k:].copy()  # a view would keep the whole ranking alive
    return np.take_along_axis(scores, columns, axis=1), columns
